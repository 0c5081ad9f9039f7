"""Tensors that lie in unlinked, mapped files, where a loaded model waits to be sharded.

The kernel may drop their pages at any time, and frees a file when its tensor is gone.
"""

import ctypes
import os
import tempfile
import warnings
import weakref
from pathlib import Path

import psutil
import torch
from torch import Tensor, UntypedStorage

from . import layout

_FOLDERS: weakref.WeakKeyDictionary[UntypedStorage, Path] = weakref.WeakKeyDictionary()
_ADVICE = "Pass offload_folder, or set TMPDIR, to name a folder on a local disk"


def choose_folder(given: str | os.PathLike[str] | None) -> Path:
    # Not /tmp, which many systems keep in memory.
    folder = Path(given or os.environ.get("TMPDIR") or "/var/tmp").expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if innermost is not None and innermost.fstype in ("tmpfs", "ramfs"):
        warnings.warn(
            f"{folder} lies in memory, so each rank will hold the whole quantized model there "
            f"until it is sharded. {_ADVICE}.",
            stacklevel=3,
        )
    return folder


def trim_heap() -> None:
    """Have glibc give back the memory of freed tensors.

    It keeps each, and then cannot use it for the next, as small objects come to lie in it. Loading
    would take several times the size of the quantized model.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def zeros(size: int, folder: Path) -> Tensor:
    trim_heap()
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix="shardable-") as file:
            # Take the space now. Were the disk to fill under a mapping, the process would die.
            os.posix_fallocate(file.fileno(), 0, size)
            data = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
    except OSError as error:
        raise OSError(
            error.errno,
            f"The quantized weights cannot wait in {folder} to be sharded: {error.strerror}. Each "
            f"rank needs room there for the whole quantized model. {_ADVICE} with that much free.",
        ) from error
    _FOLDERS[data.untyped_storage()] = folder
    # FSDP1 copies each unit whole before it keeps a shard, and that copy would stay in the heap.
    weakref.finalize(data.untyped_storage(), trim_heap).atexit = False
    return data


def parked(tensor: Tensor, folder: Path) -> Tensor:
    """A plain tensor with the same values and strides, in a file."""
    source = layout.bytes_of(tensor)
    return layout.form(tensor)._replace(cls=Tensor).within(zeros(len(source), folder).copy_(source))


def folder_of(tensor: Tensor) -> Path | None:
    return _FOLDERS.get(layout.storage(tensor))
