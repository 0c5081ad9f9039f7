"""`save_pretrained` and `float_weights`, which hold only a few layers whole at a time."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from .core import files
from .core.layer import unprepared
from .export import floats, unpacked
from .export.folder import MERGED, Writer
from .export.gather import Gather
from .integrations import peft
from .integrations.library import Library
from .integrations.pretrained import library_of

Entries = dict[str, Tensor]

# A file is written once this much has been gathered, or a quarter of the quantized bytes if less.
_FILE_BYTES = 2 << 30


def float_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The float model's state dict, one entry at a time, with the active adapters merged in.

    Every rank calls it and takes every entry. The tensors are copies, and the model is unchanged.
    """
    for entries in _BaseModel(model, merge=True).modules():
        while entries:
            name = next(iter(entries))
            yield name, entries.pop(name)


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, merge: bool = False
) -> None:
    """Write a folder that transformers' or diffusers' `from_pretrained` loads without this package.

    Every rank calls it, and rank 0 writes. If it fails, the folder holds what it held before.

    Args:
        merge: Write a float model with the active adapters merged in. Otherwise it is the
            quantized base model in its library's format, with any adapters in `folder/adapter`.
    """
    source = _BaseModel(model, merge)
    gather, on_rank_0 = source.gather, source.gather.ranks.on_rank_0
    if (library := library_of(type(source.base))) is None:
        raise TypeError(
            f"{type(source.base).__name__} is not a transformers model, nor one of diffusers. Take "
            "its tensors from shardable.full_state_dict or shardable.float_weights."
        )
    library.check_release()
    if not merge:
        gather.ranks.each(library.check_loadable, source.base, list(gather.layers.values()))
    export = _Export(library, source, Path(folder))
    try:
        on_rank_0(export.begin)
        for entries in source.modules():
            on_rank_0(export.add, entries)
            files.trim_heap()
        if not merge and peft.has_adapters(gather.model):
            on_rank_0(export.add_adapters, gather.on_rank_0(with_bytes=False))
        on_rank_0(export.finish)
    finally:
        export.clean_up()


class _BaseModel:
    """A model without its adapters: merged and dequantized, or in its library's format."""

    def __init__(self, model: nn.Module, merge: bool) -> None:
        self.gather = Gather(model)
        self.base, self.merge = peft.base_model(self.gather.model), merge
        self._floats = floats.Dequantizer(self.gather, self.base)
        self.gather.ranks.each(self._check)

    def _check(self) -> None:
        if left := unprepared(self.gather.model):
            raise NotImplementedError(
                f"Reading {left[0].label} is not supported, as it is quantized and was not "
                "prepared. Call shardable.prepare_ before sharding the model."
            )
        if self.merge:
            peft.check_mergeable(self.gather.model)

    def modules(self) -> Iterator[Entries]:
        """The entries of each module in turn."""
        return self._walk(self.base, "")

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[Entries]:
        while peft.is_adapted(module) and not self.merge:
            module = peft.original(module)
        with torch.no_grad():
            entries = self._entries(module)
        if entries:
            yield {prefix + name: entries.pop(name) for name in list(entries)}
        if not peft.is_adapted(module):
            for name, child in self.gather.children(module):
                yield from self._walk(child, f"{prefix}{name}.")

    def _entries(self, module: nn.Module) -> Entries:
        gather = self.gather
        if peft.is_adapted(module):
            return floats.entries(gather.ranks.each(peft.merged, self._floats.copy(module)))
        if (layer := gather.layers.get(module)) is None:
            return gather.tensors(module)
        if self.merge:
            return floats.entries(self._floats.layer(layer))
        return gather.ranks.each(gather.unpacked(layer).state_dict)


class _Export:
    """Rank 0's part."""

    def __init__(self, library: Library, source: _BaseModel, folder: Path) -> None:
        self._library, self._folder = library, folder
        self._base, self._merge, self._layers = source.base, source.merge, source.gather.layers
        quantized_bytes = sum(layer.layout.size for layer in self._layers.values())
        self._file_bytes = min(_FILE_BYTES, quantized_bytes // 4 or _FILE_BYTES)
        self._metadata = {"format": "pt"} | (MERGED if source.merge else {})
        self._writer: Writer | None = None
        self._block = ""
        self._waiting: Entries = {}
        self._tied: Entries = {}
        self._shapes: dict[str, torch.Size] = {}

    def begin(self) -> None:
        if self._merge and (self._folder / "adapter_config.json").exists():
            raise ValueError(
                f"{self._folder} holds an adapter, which from_pretrained would add to the merged "
                "model once more. Save the merged model to a folder of its own."
            )
        self._skeleton = self._library.skeleton(self._base, quantized=False)
        # The model whose config, ties and renamings are those of the folder.
        self._model = self._skeleton if self._merge else self._base
        self._ties = self._library.ties(self._model)
        self._writer = Writer(self._folder, self._library.weights_stem)

    def add(self, entries: Entries) -> None:
        # transformers may join a block's tensors as it writes them, so a file ends with a block.
        block = re.match(r".*?\.\d+\.|", next(iter(entries)))[0]  # type: ignore[index]
        if (
            block != self._block
            and sum(t.nbytes for t in self._waiting.values()) >= self._file_bytes
        ):
            self._write_waiting()
        self._block = block
        for name, tensor in entries.items():
            self._shapes[name] = tensor.shape
            is_tied = name in self._ties or name in self._ties.values()
            (self._tied if is_tied else self._waiting)[name] = tensor.cpu()

    def add_adapters(self, twin: nn.Module) -> None:
        assert self._writer is not None
        folder = self._writer.staging / "adapter"
        if peft.is_peft_model(twin):
            peft.outer_model(twin).save_pretrained(str(folder))
        else:
            self._library.write_adapters(peft.base_model(twin), folder)

    def finish(self) -> None:
        assert self._writer is not None
        self._check_is_complete()
        pairs = [(self._tied.get(a), self._tied.get(b)) for a, b in self._ties.items()]
        # An adapter may have changed the head or the embeddings.
        untied = not all(unpacked.same(a, b) for a, b in pairs if a is not None and b is not None)
        self._waiting |= {n: t for n, t in self._tied.items() if untied or n not in self._ties}
        self._write_waiting()
        self._library.write_config(self._model, self._base, self._writer.staging, untied)
        self._writer.commit()

    def clean_up(self) -> None:
        if self._writer is not None:
            self._writer.clean_up()

    def _check_is_complete(self) -> None:
        """`from_pretrained` would fill a gap with random numbers."""
        modules = () if self._merge else peft.base_modules(self._base)
        in_another_form = tuple(f"{path}." for path, module in modules if module in self._layers)
        for name, wanted in self._skeleton.state_dict().items():
            if not name.startswith(in_another_form) and self._shapes.get(name) != wanted.shape:
                raise ValueError(
                    f"Nothing was saved, as this model is not what its config describes: "
                    f"from_pretrained would look for {name}, of shape {list(wanted.shape)}. Update "
                    "the config, or take the tensors from shardable.float_weights."
                )

    def _write_waiting(self) -> None:
        assert self._writer is not None
        stored = self._library.as_in_a_file(self._model, self._waiting, self._metadata)
        self._waiting = {}
        self._writer.write(stored, self._metadata)
