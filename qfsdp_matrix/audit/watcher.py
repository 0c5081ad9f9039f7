"""The hooks on each rank. They run no collective, and no forward of the job's own layers.

Those on modules and optimizers end with the watched steps. Saves and loads are watched to the end.
"""

import atexit
import contextlib
import functools
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from . import calls, files, inventory, torch_private
from .record import Rank, Storage
from .reference import Reference
from .storage import StorageWatcher
from .watched import Reads, Watched

_RANK_PID = "QFSDP_AUDIT_RANK_PID"
_MOST_MODELS = 64


def is_a_ranks_child() -> bool:
    """Such as a data loader's worker, which runs the top of the script again."""
    return os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid())


def _hook(method: Callable[..., None]) -> Callable[..., None]:
    """Only a rank is watched, and a fault of ours ends the watching and not the job."""

    @functools.wraps(method)
    def guarded(self: "Watcher", *args: Any) -> None:
        if torch.compiler.is_compiling() or self.is_over or not dist.is_initialized():
            return
        if not self.is_busy:
            with self.at_work():
                method(self, *args)

    torch_private.never_compile(guarded)
    return guarded


class Watcher:
    def __init__(self, folder: str | os.PathLike[str], steps: int) -> None:
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}.")
        self._folder, self._wanted = Path(folder).resolve(), steps
        self._folder.mkdir(parents=True, exist_ok=True)
        self.is_over = False
        self.is_busy = False
        """Whether the audit itself is at work, whose calls it must not watch."""
        self._record: Rank | None = None
        self._reference, self._storage = Reference(), StorageWatcher()
        self._written: Storage | None = None
        self._is_sharding = False
        self._models: dict[nn.Module, Watched] = {}
        self._inner: set[nn.Module] = set()
        # The forward in progress: its root, its thread, and what it reads if that is traced.
        self._call: tuple[nn.Module, int, Reads | None] | None = None
        self._is_tracing = False
        self._stale: set[nn.Module] = set()
        self._lead: Any = None
        self._depth = self._steps = self._training_forwards = 0
        self._has_optimizer = False
        self._optimized: dict[int, Any] = {}
        self._rates: list[float] = []
        self._module_hooks: list[Any] = []
        self._watch_modules()
        self._step_hooks = [
            optimizers.register_optimizer_step_pre_hook(self._before_step),
            optimizers.register_optimizer_step_post_hook(self._after_step),
        ]
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._at_exit)
        calls.install()
        calls.listeners.append(self._around_call)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        except Exception as error:
            self._give_up(error)
        finally:
            self.is_busy = False

    # The libraries' calls.

    @contextlib.contextmanager
    def _around_call(self, call: calls.Call) -> Iterator[None]:
        if self.is_busy or self._is_sharding:
            yield
        elif call.kind == "shard":
            with self._around_sharding(call):
                yield
        else:
            writes = self._storage.writes
            yield
            with self.at_work():
                self._after(call, writes)

    @contextlib.contextmanager
    def _around_sharding(self, call: calls.Call) -> Iterator[None]:
        """Loading from rank 0 and the like are part of it, and no save or load of the job's."""
        grouped = [each for group in call.given(list) for each in group]
        given = [each for each in (*call.given(nn.Module), *grouped) if isinstance(each, nn.Module)]
        with self.at_work():
            for model in given:
                if vars(model):  # FSDP1's constructor is given its own empty self too
                    self._reference.before_sharding(model)
        if call.args and type(call.args[0]).__name__ == "Accelerator":
            self._storage.note_accelerate()
        self._is_sharding = True
        try:
            yield
        finally:
            self._is_sharding = False
        results = call.result if isinstance(call.result, tuple | list) else [call.result]
        with self.at_work():
            for model in [each for each in results if isinstance(each, nn.Module)] or given[:1]:
                self._reference.after_sharding(model)

    def _after(self, call: calls.Call, writes_before: int) -> None:
        if call.kind == "load_quantized":
            if call.args[0].pre_quantized:
                self._reference.from_quantized_files.update(call.given(nn.Module))
        elif call.kind == "save_model":
            self._storage.save_model(call, writes_before)
        else:
            getattr(self._storage, call.kind)(call)
        if self._record is not None and self._storage.record() != self._written:
            self._write()

    # Forwards and steps.

    def _watch_modules(self) -> None:
        self._module_hooks = self._module_hooks or [
            modules.register_module_forward_pre_hook(self._before_call),
            modules.register_module_forward_hook(
                self._after_call, with_kwargs=True, always_call=True
            ),
        ]

    def _stop_watching_modules(self) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()

    def _after_fork(self) -> None:
        if dist.is_initialized():  # a rank's child, such as a data-loader worker
            self.close()

    def _model(self, root: nn.Module) -> Watched | None:
        if self._record is None:
            self._record = Rank(dist.get_rank(), dist.get_world_size())
            os.environ.pop("QFSDP_AUDIT_FOLDER", None)  # a rank's children are no ranks
            os.environ[_RANK_PID] = str(os.getpid())
            self._write()
        known = self._models.get(root)
        if known is not None and (known.is_parallel or not inventory.is_parallel(root)):
            return known
        has_state = next(iter((*root.parameters(), *root.buffers())), None) is not None
        if root in self._inner or not has_state or len(self._models) >= _MOST_MODELS:
            return None
        inner = set(root.modules()) - {root}
        self._inner |= inner
        self._models = {m: w for m, w in self._models.items() if m not in inner}
        self._models[root] = Watched(root, self._reference)
        return self._models[root]

    @_hook
    def _before_call(self, module: nn.Module, args: Any) -> None:
        if self._call is not None or torch_private.in_backward():
            return
        is_new = module not in self._models
        watched, reads = self._model(module), None
        self._is_tracing = watched is not None and (not watched.forwards or module in self._stale)
        if watched is not None and self._is_tracing:
            if not is_new:
                watched.look()
            self._stale.discard(module)
            reads = None if watched.is_compiled else Reads().start()
        self._call = module, threading.get_ident(), reads

    @_hook
    def _after_call(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """`rest` has the keyword arguments and the output, or less after an exception."""
        if self._call is None or self._call[1] != threading.get_ident():
            return
        root, _, reads = self._call
        watched = self._models.get(root)
        if len(rest) == 2:
            self._reference.after_call(module, args, *rest)
        if watched is not None and self._is_tracing and torch_private.is_fsdp2(module):
            with torch_private.unwatched():
                watched.after_unit(module)
        if module is not root:
            return
        self._end_call()
        if watched is None:
            return
        if self._is_tracing:
            watched.after_forward(reads)
            self._storage.learn(watched.held, watched.lost())
        watched.forwards += 1
        if torch.is_grad_enabled() and watched.held.trained():
            self._training_forwards += 1
            watched.note_batch([args, *rest[:-1]])
            if self._training_forwards == 1:
                self._has_optimizer = bool(_instances(torch.optim.Optimizer))
        if self._lead is None and watched.forwards == self._wanted:
            # These may be all the steps there are. An optimizer's first step begins them anew.
            self._steps = 0 if self._has_optimizer else self._wanted
            self._report(done=watched.is_parallel and not self._has_optimizer)
            if watched.is_parallel and not self._has_optimizer:
                self._stop_watching_modules()

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call is not None and call[2] is not None:
            call[2].stop()

    @_hook
    def _before_step(self, optimizer: Any, *rest: Any) -> None:
        if _only_makes_state():
            return
        self._note_optimized(optimizer)
        if self._lead is None:
            self._begin_training(optimizer)
        if optimizer is self._lead:
            self._depth += 1  # a subclass that calls super().step() is hooked twice
            for watched in self._models.values():
                watched.before_step()

    def _note_optimized(self, optimizer: Any) -> None:
        groups = vars(optimizer).get("param_groups", ())  # a wrapper has its inner one's
        self._optimized |= {id(p): p for group in groups for p in group["params"]}

    def _begin_training(self, optimizer: Any) -> None:
        self._lead, self._steps = optimizer, 0
        self._reference.before_first_step()
        self._watch_modules()
        if not any(watched.is_parallel for watched in self._models.values()):
            # The forward was compiled whole, or called by name, so we never saw its root.
            units = [module for module in _instances(nn.Module) if inventory.is_unit(module)]
            for unit in sorted(units, key=lambda unit: -len(list(unit.modules()))):
                self._model(unit)
        for root, watched in self._models.items():
            watched.look()  # what we traced may have been calibration, and the model another since
            self._stale.add(root)
        self._report(done=False)  # in case the job dies in this step

    @_hook
    def _after_step(self, optimizer: Any, *rest: Any) -> None:
        if optimizer is not self._lead or not self._depth:
            return
        self._depth -= 1
        if self._depth:
            return
        self._steps += 1
        skipped = bool(getattr(optimizer, "found_inf", 0))  # by a gradient scaler
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        self._rates.append(0.0 if skipped else max(rates))
        for watched in self._models.values():
            watched.after_step()
        self._report(done=self._steps >= self._wanted)
        if self._steps >= self._wanted:
            self.end()

    def _report(self, done: bool) -> None:
        models = [watched.summary(set(self._optimized)) for watched in self._models.values()]
        if any(model.left_out for model in models):  # another optimizer may step less often
            for optimizer in _instances(torch.optim.Optimizer):
                self._note_optimized(optimizer)
            models = [watched.summary(set(self._optimized)) for watched in self._models.values()]
        held = set().union(*(watched.parameter_ids() for watched in self._models.values()))
        # Master weights are in no model either, but they are given gradients.
        strays = [p for i, p in self._optimized.items() if i not in held and p.grad is None]
        patches = sys.modules.get("qfsdp_matrix.shardable.patches")
        self._write(
            models=models,
            steps=self._steps,
            done=done,
            optimizer=self._lead is not None or self._has_optimizer,
            learning_rates=self._rates,
            strays=len(strays),
            under_fix=patches is not None and patches.is_enabled(),
        )

    def _write(self, **changes: Any) -> None:
        record = self._record or Rank(dist.get_rank(), dist.get_world_size())
        self._written = self._storage.record()
        self._record = replace(record, time=time.time(), storage=self._written, **changes)
        files.write(self._folder / f"rank-{record.rank}.json", asdict(self._record))

    def _at_exit(self) -> None:
        """For a job that ends before an optimizer has stepped."""
        if self.is_over or not self._models or self._steps or self._lead is not None:
            return
        with self.at_work():
            self._steps = max(watched.forwards for watched in self._models.values())
            assert self._record is not None
            self._record.never_stepped = self._has_optimizer and not hasattr(sys, "last_value")
            self._report(done=True)

    def _give_up(self, error: Exception) -> None:
        self.close()
        with contextlib.suppress(OSError, ValueError):  # the second, with no process group
            # Its message is left out, since it might name a folder.
            where = traceback.extract_tb(error.__traceback__)[-1]
            self._write(models=[], done=True, fault=f"{type(error).__name__} in {where.name}")

    def close(self) -> None:
        """Stop watching saves and loads too."""
        self.end()
        if self._around_call in calls.listeners:
            calls.listeners.remove(self._around_call)

    def end(self) -> None:
        self.is_over = True
        self._end_call()
        self._stop_watching_modules()
        before, after = self._step_hooks
        if not self._depth and torch_private.is_last_step_hook(after):
            before.remove()
            after.remove()
        self._models, self._inner, self._stale, self._optimized = {}, set(), set(), {}
        self._lead = None
        self._reference.drop_copies()


def _instances(cls: type) -> list[Any]:
    return [item for item in gc.get_objects() if issubclass(type(item), cls)]


def _only_makes_state() -> bool:
    """torch's checkpoints step a new optimizer at a rate of zero, so that it has a state."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)
