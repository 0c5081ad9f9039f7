"""The one line in which `enable` says what it changed, on rank 0."""

import atexit
import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..startup.after_import import after_import


@dataclass
class _Notice:
    """What has happened since the last line."""

    prepared: Counter[str] = field(default_factory=Counter)
    """Layers, by class."""
    refusal: str | None = None
    has_adapters: bool = False
    was_prepared: bool = False
    """By the job itself."""


_notice: _Notice | None = None
_was_said = False
# Set once the process has built a module. A launcher never does, and has nothing to say.
_rank: int | None = None
_hooks: list[Any] = []


def start() -> None:
    global _notice, _was_said
    _notice, _was_said = None, False
    after_import("torch", _watch_for_a_model)
    atexit.register(_at_exit)


def stop() -> None:
    global _notice
    _notice = None
    atexit.unregister(_at_exit)
    while _hooks:
        _hooks.pop().remove()


def current() -> _Notice:
    global _notice
    _notice = _notice or _Notice()
    return _notice


def say() -> None:
    """When a sharded model starts its first forward."""
    global _notice, _was_said
    notice, _notice = _notice, None
    if notice is not None:
        _was_said = True
        _note_rank()
        _print(_text(notice))


def _text(notice: _Notice) -> str:
    changes = []
    if notice.prepared:
        counts = ", ".join(f"{count} {name}" for name, count in notice.prepared.items())
        changes.append(f"prepared {counts} layers for sharding")
    if notice.has_adapters:
        changes.append("will save and resume the adapters whole")
    text = ", and ".join(changes) or "changed nothing"
    if notice.refusal:
        return f"{text}. It left quantized layers as they are: {notice.refusal}"
    if not notice.prepared and notice.was_prepared:
        return f"{text}. The job has prepared its quantized layers itself."
    if not notice.prepared:
        return f"{text}. The sharded model has no quantized layer to prepare."
    return f"{text}."


def _watch_for_a_model(torch: Any) -> None:
    _hooks.append(torch.nn.modules.module.register_module_parameter_registration_hook(_note_rank))


def _note_rank(*ignored: object) -> None:
    global _rank
    dist = sys.modules["torch"].distributed
    if dist.is_available() and dist.is_initialized():
        _rank = dist.get_rank()
    elif _rank is None:
        _rank = 0 if os.environ.get("RANK", "0") == "0" else 1


def _at_exit() -> None:
    say()
    if not _was_said:
        _print("changed nothing, as no model was sharded with FSDP.")


def _print(text: str) -> None:
    if _rank == 0:
        print("qfsdp-matrix fix:", *text.split(), file=sys.stderr, flush=True)
