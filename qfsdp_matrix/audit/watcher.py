"""The hooks on each rank. They run no forward and no collective, and end with the watched steps."""

import atexit
import contextlib
import functools
import gc
import json
import os
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from . import inventory, torch_private
from .watched import Reads, Watched

FORMAT = 1
_MOST_MODELS = 64


def _hook(method: Callable[..., None]) -> Callable[..., None]:
    """Only a rank is watched, and a fault of ours ends the watching and not the job."""

    @functools.wraps(method)
    def guarded(self: "Watcher", *args: Any) -> None:
        if torch.compiler.is_compiling() or self.is_over or not dist.is_initialized():
            return
        try:
            method(self, *args)
        except Exception as error:
            self.give_up(error)

    torch_private.never_compile(guarded)
    return guarded


class Watcher:
    def __init__(self, folder: str | os.PathLike[str], steps: int) -> None:
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}.")
        self._folder, self._wanted = Path(folder).resolve(), steps
        self._folder.mkdir(parents=True, exist_ok=True)
        self.is_over = False
        self._rank: tuple[int, int] | None = None
        self._models: dict[nn.Module, Watched] = {}
        self._inner: set[nn.Module] = set()
        # The forward in progress: its root, its thread, and what it reads if that is traced.
        self._call: tuple[nn.Module, int, Reads | None] | None = None
        self._is_tracing = False
        self._stale: set[nn.Module] = set()
        self._lead: Any = None
        self._depth = self._steps = 0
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

    def _watch_modules(self) -> None:
        self._module_hooks = self._module_hooks or [
            modules.register_module_forward_pre_hook(self._before_call),
            modules.register_module_forward_hook(self._after_call, always_call=True),
        ]

    def _stop_watching_modules(self) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()

    def _after_fork(self) -> None:
        if dist.is_initialized():  # a rank's child, such as a data-loader worker
            self.end()

    def _model(self, root: nn.Module) -> Watched | None:
        if self._rank is None:
            self._rank = dist.get_rank(), dist.get_world_size()
            os.environ.pop("QFSDP_AUDIT_FOLDER", None)  # a rank's children are no ranks
            self._write([], done=False)
        known = self._models.get(root)
        if known is not None and (known.is_parallel or not inventory.is_parallel(root)):
            return known
        has_state = next(iter((*root.parameters(), *root.buffers())), None) is not None
        if root in self._inner or not has_state or len(self._models) >= _MOST_MODELS:
            return None
        inner = set(root.modules()) - {root}
        self._inner |= inner
        self._models = {m: w for m, w in self._models.items() if m not in inner}
        self._models[root] = Watched(root)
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
            reads = None if watched.is_compiled else Reads().__enter__()
        self._call = module, threading.get_ident(), reads

    @_hook
    def _after_call(self, module: nn.Module, *rest: Any) -> None:
        if self._call is None or self._call[1] != threading.get_ident():
            return
        root, _, reads = self._call
        watched = self._models.get(root)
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
        watched.forwards += 1
        if self._lead is None and watched.forwards == self._wanted:
            # These may be all the steps there are. An optimizer's first step begins them anew.
            will_train = torch.is_grad_enabled() and bool(_instances(torch.optim.Optimizer))
            self._steps = 0 if will_train else self._wanted
            self._report(done=watched.is_parallel and not will_train, will_train=will_train)
            if watched.is_parallel and not will_train:
                self._stop_watching_modules()

    def _end_call(self) -> None:
        call, self._call = self._call, None
        if call is not None and call[2] is not None:
            call[2].__exit__(None, None, None)

    @_hook
    def _before_step(self, optimizer: Any, *rest: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._optimized |= {id(p): p for p in parameters}
        if self._lead is None:
            self._begin_training(optimizer)
        if optimizer is self._lead:
            self._depth += 1  # a subclass that calls super().step() is hooked twice
            for watched in self._models.values():
                watched.before_step()

    def _begin_training(self, optimizer: Any) -> None:
        self._lead, self._steps = optimizer, 0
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
        if optimizer is not self._lead:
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

    def _report(self, done: bool, will_train: bool = False) -> None:
        held = set().union(*(watched.parameter_ids() for watched in self._models.values()))
        # Master weights are in no model either, but they are given gradients.
        strays = [p for i, p in self._optimized.items() if i not in held and p.grad is None]
        self._write(
            [watched.summary(set(self._optimized)) for watched in self._models.values()],
            done=done,
            optimizer=self._lead is not None or will_train,
            learning_rates=self._rates,
            strays=len(strays),
        )

    def _write(self, models: list[Any], **more: Any) -> None:
        rank, world = self._rank or (dist.get_rank(), dist.get_world_size())
        record = {"format": FORMAT, "rank": rank, "world": world, "steps": self._steps}
        draft = self._folder / f".rank-{rank}.json"
        draft.write_text(json.dumps(record | more | {"models": models}))
        draft.replace(self._folder / f"rank-{rank}.json")

    def _at_exit(self) -> None:
        """For a job with no optimizer that ends before it has made all of its steps."""
        with contextlib.suppress(Exception):
            if not self.is_over and self._models and not self._steps and self._lead is None:
                self._steps = max(watched.forwards for watched in self._models.values())
                self._report(done=True)

    def give_up(self, error: Exception) -> None:
        self.end()
        with contextlib.suppress(OSError):
            # Its message is left out, since it might name a folder.
            where = traceback.extract_tb(error.__traceback__)[-1]
            self._write([], done=True, fault=f"{type(error).__name__} in {where.name}")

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


def _instances(cls: type) -> list[Any]:
    return [item for item in gc.get_objects() if issubclass(type(item), cls)]
