"""Turns an exception, a death or a stack dump into an outcome."""

import dis
import inspect
import re
import signal
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from qfsdp_matrix.adapter import Adapter, Unsupported
from qfsdp_matrix.errors import moved_in_torch
from qfsdp_matrix.results.cells import MISFIT, OUT_OF_MEMORY, Outcome, Status
from qfsdp_matrix.results.privacy import scrub, short_path

_TRANSPORT = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|Timed out waiting|Broken pipe"
    r"|ncclRemoteError|remote process exited|Watchdog caught"
)
_OUT_OF_MEMORY = re.compile(
    r"^(\w+\.)*(OutOf)?MemoryError|CUDA.*out of memory|DefaultCPUAllocator: (can't|not enough)"
    r"|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure.*out of memory",
    re.MULTILINE,
)
_STICKY = re.compile(r"CUDA error|AcceleratorError|CUBLAS_STATUS_EXECUTION_FAILED|cuDNN error")
_REFUSAL = re.compile(r"not (yet |currently )?support|unsupported", re.IGNORECASE)
_SHARDING = re.compile(r"FSDP|DTensor|shard", re.IGNORECASE)
_DISPATCH_GAP = re.compile(r"aten\.|c10d")
_SIGNATURE = re.compile(
    r"\(\) (got an unexpected keyword|missing \d+ required|takes .* positional)"
)
_DUMPED_FRAME = re.compile(r'File "(.+)", line \d+ in (\S+)')
# Frames that only pass a call on: the harness's, and torch's generic wrappers.
_CONDUITS = (
    "cases/",
    "qfsdp_cases/",
    "qfsdp_matrix/adapter.py",
    "qfsdp_matrix/runner/",
    "contextlib.py",
    "torch/utils/_contextlib.py",
    "torch/_ops.py",
    "torch/_library/",
    "torch/_compile.py",
    "torch/_dynamo/eval_frame.py",
)
_MESSAGE_LIMIT = 1500


def is_transport(outcome: Outcome) -> bool:
    return bool(_TRANSPORT.search(outcome.message))


def is_sticky(outcome: Outcome) -> bool:
    """After a failed kernel, every later CUDA call of the process fails too."""
    return bool(_STICKY.search(outcome.message))


def from_exception(error: BaseException, ours: bool = False) -> Outcome:
    # torch.distributed.checkpoint wraps each rank's exception, with its stack, in one of its own.
    frames = traceback.extract_tb(error.__traceback__)
    stack = "".join(traceback.format_exception(error))
    if type(error).__name__ == "CheckpointException":
        error, frames = next(iter(error.failures.values()))  # type: ignore[attr-defined]
    message = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    if not str(error) and frames:
        message += f": {frames[-1].line}"
    frame = _innermost([(entry.filename, entry.name) for entry in reversed(frames)])
    status: Status = "harness_error" if ours else "error"
    if reason := moved_in_torch(error):
        status, message = "harness_error", reason
    elif _OUT_OF_MEMORY.search(message):
        status, message = "untested", f"{OUT_OF_MEMORY}\n{message}"
    elif place := _misfit_in(error):
        status, message, frame = "untested", f"{MISFIT}: {message}", place
    elif not ours and (isinstance(error, Unsupported) or _is_refusal(error, message, frame)):
        status = "unsupported"
    return _outcome(status, message, frame, stack)


def _misfit_in(error: BaseException) -> str:
    """The adapter's frame, if it asked the library for a name or a signature that is not there."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    while frames and _only_looks_up(frames[-1]):
        frames.pop()
    if not (frames and _defines_an_adapter(frames[-1].f_globals)):
        return ""
    code = frames[-1].f_code
    if isinstance(error, ImportError):
        # If the library itself is not there, no other adapter would do better.
        is_lookup = not isinstance(error, ModuleNotFoundError) or "." in (error.name or "")
    elif isinstance(error, AttributeError):
        is_lookup = inspect.ismodule(error.obj) or inspect.isclass(error.obj)
    else:
        is_lookup = isinstance(error, TypeError) and bool(_SIGNATURE.search(str(error)))
    return f"{short_path(code.co_filename)}:{code.co_name}" if is_lookup else ""


def _only_looks_up(frame: FrameType) -> bool:
    """The import system, or the `__getattr__` of a lazy module or of an enum."""
    is_importing = frame.f_globals.get("__name__", "").partition(".")[0] == "importlib"
    return is_importing or frame.f_code.co_name == "__getattr__"


def _defines_an_adapter(names: dict[str, Any]) -> bool:
    classes = (value for value in names.values() if inspect.isclass(value))
    return any(issubclass(c, Adapter) and c.__module__ == names.get("__name__") for c in classes)


def _is_refusal(error: BaseException, message: str, frame: str) -> bool:
    """The library, not torch, says it does not support sharding. A missing op is no refusal."""
    return bool(
        frame
        and not frame.startswith("torch/")
        and _is_deliberate(error)
        and _REFUSAL.search(message)
        and _SHARDING.search(message)
        and not _DISPATCH_GAP.search(message)
    )


def _is_deliberate(error: BaseException) -> bool:
    """A `raise` or an `assert` made it. Python itself says "unsupported operand type(s)"."""
    stack = error.__traceback__
    if stack is None:  # it came from another rank
        return not isinstance(error, TypeError)
    while stack.tb_next:
        stack = stack.tb_next
    return stack.tb_frame.f_code.co_code[stack.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it started."""
    counters = Path("/proc/vmstat")
    found = re.search(r"oom_kill (\d+)", counters.read_text()) if counters.exists() else None
    return int(found[1]) if found else 0


def from_death(exit_code: int, log: str, out_of_memory: bool = False) -> Outcome:
    if exit_code == -signal.SIGKILL and out_of_memory:
        return Outcome(status="untested", message=OUT_OF_MEMORY)
    names = {-number: number.name for number in signal.Signals}
    how = f"was killed by {names[exit_code]}" if exit_code in names else f"exited with {exit_code}"
    # When gloo aborts, the reason is only in the log.
    reasons = re.findall(r"what\(\):\s*(.*)", log)
    message = f"the process {how}" + (f": {reasons[-1]}" if reasons else "")
    dump = log[max(log.rfind("Fatal Python error"), 0) :].partition("\nExtension modules")[0]
    return _outcome("crash", message, _dumped_frame(dump), dump)


def from_hang(dump: str, seconds: float) -> Outcome:
    return _outcome("hang", f"no progress for {seconds:g} s", _dumped_frame(dump), dump)


def _dumped_frame(dump: str) -> str:
    main_thread = dump[max(dump.rfind("hread 0x"), 0) :]  # faulthandler writes it last
    return _innermost(_DUMPED_FRAME.findall(main_thread))


def _innermost(frames: list[tuple[str, str]]) -> str:
    for file, function in frames:
        if not (path := short_path(file)).startswith(_CONDUITS):
            return f"{path}:{function}"
    return ""


def _outcome(status: Status, message: str, frame: str, stack: str) -> Outcome:
    lines = [line[:400] for line in stack.splitlines() if line.strip(" ^~")]
    if len(lines) > 80:
        lines = [*lines[:20], "  ...", *lines[-60:]]
    return Outcome(
        status=status,
        message=scrub(message[:_MESSAGE_LIMIT]),
        frame=frame,
        traceback=scrub("\n".join(lines)),
    )
