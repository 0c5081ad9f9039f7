"""Bytes that lie in an unlinked file, where a loaded model waits to be sharded.

The kernel may drop their pages at any time, and frees the file when its last tensor is gone.

The ranks of a machine share one file, with no collective. It is only ever appended to. A rank that
comes to a place first writes its bytes there. A later one compares its own with them, and goes to
another file if they differ. Each maps the file privately, so no rank sees another's changes.
"""

import contextlib
import ctypes
import fcntl
import glob
import mmap
import os
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from . import layout

_PREFIX = "shardable-"
_ADVICE = "Pass offload_folder, or set TMPDIR, to name a folder on a local disk"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def trim_heap() -> None:
    """Have glibc give back the memory of freed tensors.

    It keeps each, and then cannot use it for the next, as small objects come to lie in it. Loading
    would take several times the size of the quantized model.
    """
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


class _File:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def has(self, data: Tensor, offset: int) -> bool:
        """Whether `data` lies at `offset`, after writing it if the file ends before there."""
        with _locked(self._descriptor):
            size = os.fstat(self._descriptor).st_size
            if size <= offset:
                with open(self._descriptor, "r+b", closefd=False) as file:
                    file.seek(offset)
                    file.write(data.numpy().data)
                return True
        return size >= offset + len(data) and torch.equal(self.map(offset, len(data)), data)

    def map(self, offset: int, size: int) -> Tensor:
        # Python's own mmap would keep a descriptor for each, and a model has a thousand layers.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_PRIVATE, self._descriptor, offset)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, _unmap, address, size).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8)


def _unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)
    trim_heap()  # FSDP1 copies each unit whole before it keeps a shard, and that copy would stay


@contextlib.contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:  # a network file system, on which `_open_files` finds nobody to share with
        yield
        return
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


class _Record(NamedTuple):
    store: "Store"
    file: _File
    offset: int
    size: int

    def tensor(self) -> Tensor:
        data = self.file.map(self.offset, self.size)
        _RECORDS[data.untyped_storage()] = self
        return data


_RECORDS: weakref.WeakKeyDictionary[UntypedStorage, _Record] = weakref.WeakKeyDictionary()


class Store:
    """One process's place in the file."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        # Not /tmp, which many systems keep in memory.
        self._folder = Path(folder or os.environ.get("TMPDIR") or "/var/tmp").expanduser().resolve()
        self._folder.mkdir(parents=True, exist_ok=True)
        _warn_if_in_memory(self._folder)
        self._file: _File | None = None
        self._offset = 0

    def put(self, data: Tensor, like: Tensor | None = None) -> Tensor:
        """A copy of these bytes. If `like` lies in the same but for a header, none is written."""
        record = None if like is None else _RECORDS.get(layout.storage(like))
        if record is not None and record.size == len(data):
            known, header = record.tensor(), layout.HEADER_BYTES
            if torch.equal(known[header:], data[header:]):
                known[:header] = data[:header]
                return known
        try:
            if self._file is None or not self._file.has(data, self._offset):
                self._file, self._offset = self._file_that_begins_with(data), 0
            stored = _Record(self, self._file, self._offset, len(data)).tensor()
        except OSError as error:
            raise OSError(
                error.errno,
                f"The quantized weights cannot wait in {self._folder} to be sharded: "
                f"{error.strerror}. It needs room for the whole quantized model. {_ADVICE} with "
                "that much free.",
            ) from error
        self._offset += -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
        return stored

    def _file_that_begins_with(self, data: Tensor) -> _File:
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            with _locked(folder):  # or ranks that start together would each make their own
                for file in _open_files(self._folder):
                    if file.has(data, 0):
                        return file
                descriptor, name = tempfile.mkstemp(prefix=_PREFIX, dir=self._folder)
                os.unlink(name)
                file = _File(descriptor)
                file.has(data, 0)
                return file
        finally:
            os.close(folder)


def _open_files(folder: Path) -> Iterator[_File]:
    """The unlinked files of ours in `folder`, which this user's processes have open."""

    def is_ours(link: str) -> bool:
        name, status = os.readlink(link), os.stat(link)
        is_named = name.startswith(str(folder / _PREFIX))
        return is_named and status.st_nlink == 0 and status.st_uid == os.geteuid()

    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # it is another user's, or has been closed
            if os.readlink(link).startswith(str(folder / _PREFIX)):
                descriptor = os.open(link, os.O_RDWR)
                file = _File(descriptor)
                if is_ours(f"/proc/self/fd/{descriptor}"):  # its number may have been reused
                    yield file


def _warn_if_in_memory(folder: Path) -> None:
    import psutil  # `fix` may run where this package's dependencies are not installed

    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if innermost is not None and innermost.fstype in ("tmpfs", "ramfs"):
        warnings.warn(
            f"{folder} lies in memory, so the whole quantized model will be held there until it "
            f"is sharded. {_ADVICE}.",
            stacklevel=4,
        )


def copied(tensor: Tensor, store: Store) -> Tensor:
    """A plain tensor with the same values and strides, in the file."""
    data = store.put(layout.bytes_of(tensor).cpu(), like=tensor)
    return layout.form(tensor)._replace(cls=Tensor).within(data)


def store_of(tensor: Tensor) -> Store | None:
    record = _RECORDS.get(layout.storage(tensor))
    return None if record is None else record.store
