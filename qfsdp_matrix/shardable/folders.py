"""`save_pretrained`: writes a transformers folder, a few blocks at a time."""

import contextlib
import copy
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from . import adapters, convert, disk, hugging_face
from .pieces import Reader

# A file is written once this much has been gathered, or a quarter of the quantized bytes if less.
_FILE_BYTES = 2 << 30
_WEIGHT_FILES = re.compile(
    r"(model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
)


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, merge: bool = False
) -> None:
    """Write a folder that transformers' `from_pretrained` loads without this package.

    Every rank calls it, and rank 0 writes. If it fails, the folder holds what it held before.

    Args:
        merge: Write a float model with the active adapters merged in. Otherwise it is the
            quantized base model in its library's format, and the adapters are peft's to save.
    """
    reader = Reader(model)
    base = adapters.base_model(reader.model)
    if not hugging_face.is_model(base):
        raise TypeError(
            f"{type(base).__name__} is not a transformers model. Take its tensors from "
            "shardable.full_state_dict or shardable.float_weights."
        )
    layers = list(reader.layers.values())
    if not merge:
        reader.ranks.each(hugging_face.check_loadable, base, layers)
    file_bytes = min(_FILE_BYTES, sum(layer.layout.size for layer in layers) // 4 or _FILE_BYTES)
    pieces = reader.pieces(floats=merge)
    writer = _Writer(base, Path(folder), merge, file_bytes)
    try:
        reader.ranks.on_rank_0(writer.begin)
        for piece in pieces:
            reader.ranks.on_rank_0(writer.add, piece)
            disk.trim_heap()
        reader.ranks.on_rank_0(writer.finish)
    finally:
        writer.clean_up()


class _Writer:
    """Writes into a hidden folder inside the user's, and moves the files out once all are there."""

    def __init__(self, base: Any, folder: Path, merge: bool, file_bytes: int) -> None:
        self._base, self._folder, self._merge, self._file_bytes = base, folder, merge, file_bytes
        self._made: list[Path] = []
        self._staging: Path | None = None
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._block = ""
        self._files: list[list[str]] = []
        self._total_bytes = 0
        self._metadata = {"format": "pt"}

    def begin(self) -> None:
        if self._merge and (self._folder / "adapter_config.json").exists():
            raise ValueError(
                f"{self._folder} holds an adapter, which from_pretrained would add to the merged "
                "model once more. Save the merged model to a folder of its own."
            )
        # The model whose config, ties and renamings are those of the folder.
        self._model = hugging_face.skeleton(self._base, False) if self._merge else self._base
        self._ties: dict[str, str] = self._model.get_expanded_tied_weights_keys(all_submodels=True)
        self._tied: dict[str, Tensor] = {}
        self._made = [p for p in (self._folder, *self._folder.parents) if not p.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=self._folder))

    def add(self, piece: dict[str, Tensor]) -> None:
        # transformers may join a block's tensors as it writes them, so a file ends with a block.
        block = re.match(r".*?\.\d+\.|", next(iter(piece)))[0]  # type: ignore[index]
        if block != self._block and self._waiting_bytes >= self._file_bytes:
            self._write_waiting()
        self._block = block
        for name, tensor in piece.items():
            if name in self._ties or name in self._ties.values():
                self._tied[name] = tensor
            else:
                self._waiting[name] = tensor.cpu()
                self._waiting_bytes += tensor.nbytes

    def finish(self) -> None:
        assert self._staging is not None
        config = copy.deepcopy(self._model.config)
        config.architectures = [hugging_face.model_class(self._base).__name__]
        if self._are_still_tied():
            self._tied = {name: t for name, t in self._tied.items() if name not in self._ties}
        else:  # an adapter has changed the head or the embeddings
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        self._waiting |= {name: tensor.cpu() for name, tensor in self._tied.items()}
        self._write_waiting()
        self._name_the_files(self._staging)
        config.save_pretrained(self._staging)
        if self._base.can_generate():
            self._base.generation_config.save_pretrained(self._staging)
        if self._base.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(self._model, self._staging, config=config)
            config.save_pretrained(self._staging)
        _move_into_place(self._staging, self._folder)
        self._made = []

    def clean_up(self) -> None:
        if self._staging is not None:
            shutil.rmtree(self._staging, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _are_still_tied(self) -> bool:
        pairs = [(self._tied.get(a), self._tied.get(b)) for a, b in self._ties.items()]
        return all(convert.same(a, b) for a, b in pairs if a is not None and b is not None)

    def _write_waiting(self) -> None:
        from safetensors.torch import save_file

        assert self._staging is not None
        stored = hugging_face.as_in_a_file(self._model, self._waiting, self._metadata)
        self._waiting, self._waiting_bytes = {}, 0
        for name, tensor in stored.items():
            # safetensors refuses tensors that share memory, as the experts of one weight do.
            is_part = tensor.nbytes != tensor.untyped_storage().nbytes()
            stored[name] = tensor.clone().contiguous() if is_part else tensor.contiguous()
        if stored:
            save_file(stored, self._staging / str(len(self._files)), self._metadata)
            self._files.append(list(stored))
            self._total_bytes += sum(tensor.nbytes for tensor in stored.values())

    def _name_the_files(self, staging: Path) -> None:
        count = len(self._files)
        if count == 1:
            (staging / "0").rename(staging / "model.safetensors")
            return
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._files):
            name = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
            (staging / str(number)).rename(staging / name)
            weight_map |= dict.fromkeys(keys, name)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
        (staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _move_into_place(staging: Path, folder: Path) -> None:
    """An earlier model's weights go. Other files, such as a tokenizer's, stay."""
    new = [path.name for path in staging.iterdir()]
    old = [p.name for p in folder.iterdir() if p.name in new or _WEIGHT_FILES.fullmatch(p.name)]
    replaced = staging / "replaced"
    replaced.mkdir()
    moves = [(folder / name, replaced / name) for name in old]
    moves += [(staging / name, folder / name) for name in new]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
