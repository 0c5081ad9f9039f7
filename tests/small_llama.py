"""A small Llama with random weights, its tokenizer and some texts, made with no network."""

import sys
from pathlib import Path

WORDS = ["<unk>", *(f"w{number}" for number in range(63))]
TEXT = "w1 w2 w3 w4"


def write(folder):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "w0", "pad_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    Path(folder, "texts").write_text(f"{TEXT}\n" * 8)


if __name__ == "__main__":
    write(sys.argv[1])
