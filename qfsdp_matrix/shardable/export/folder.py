"""Writes a model's folder so that, whatever happens, it holds the old model or the new one."""

import contextlib
import json
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

# A merged model's files say so in their metadata.
MERGED = {"shardable": "merged"}

_STAGING, _REPLACED = ".saving-", "replaced"
_WEIGHT_FILES = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)"
    r"(\.index\.json)?"
)


def holds_a_merged_model(folder: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    for path in sorted(folder.glob("*.safetensors")):
        if _WEIGHT_FILES.fullmatch(path.name):
            with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
                return MERGED.items() <= (file.metadata() or {}).items()
    return False


class Writer:
    """Writes into a hidden folder inside the user's, and moves the files out once all are there."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._files: list[list[str]] = []
        self._total_bytes = 0
        self._made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"{_STAGING}*"):
            if not (stale / _REPLACED).exists():  # which may have the only copy of the old model
                shutil.rmtree(stale, ignore_errors=True)
        self.staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))

    def write(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        """One file of weights."""
        from safetensors.torch import save_file

        for name, tensor in tensors.items():
            # safetensors refuses tensors that share memory, as the experts of one weight do.
            is_part = tensor.nbytes != tensor.untyped_storage().nbytes()
            tensors[name] = tensor.clone().contiguous() if is_part else tensor.contiguous()
        if tensors:
            save_file(tensors, self.staging / str(len(self._files)), metadata)
            self._files.append(list(tensors))
            self._total_bytes += sum(tensor.nbytes for tensor in tensors.values())

    def commit(self) -> None:
        self._name_the_files()
        with _signals_deferred():
            _move_into_place(self.staging, self._folder)
            self._made = []
            for staging in self._folder.glob(f"{_STAGING}*"):
                shutil.rmtree(staging, ignore_errors=True)

    def clean_up(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _name_the_files(self) -> None:
        staging, stem, count = self.staging, self._stem, len(self._files)
        if count == 1:
            (staging / "0").rename(staging / f"{stem}.safetensors")
            return
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._files):
            name = f"{stem}-{number + 1:05d}-of-{count:05d}.safetensors"
            (staging / str(number)).rename(staging / name)
            weight_map |= dict.fromkeys(keys, name)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
        (staging / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _move_into_place(staging: Path, folder: Path) -> None:
    """An earlier model's weights go. Other files, such as a tokenizer's, stay."""
    new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    old = {name for name in new if (folder / name).exists()}
    old |= {Path(path.name) for path in folder.iterdir() if _WEIGHT_FILES.fullmatch(path.name)}
    moves = [(folder / name, staging / _REPLACED / name) for name in old]
    moves += [(staging / name, folder / name) for name in new]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Those with which a scheduler, a launcher or a terminal ends a job."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only that one may set a handler
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        if signal.getsignal(number) is not None  # a handler from outside Python cannot be put back
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
