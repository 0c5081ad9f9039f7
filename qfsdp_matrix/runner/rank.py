"""A rank: it obeys one command at a time, and stays alive after an exception."""

import gc
import importlib
import sys
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from qfsdp_matrix import locators
from qfsdp_matrix.adapter import Adapter
from qfsdp_matrix.planning import plugins
from qfsdp_matrix.results.cells import Outcome
from qfsdp_matrix.results.privacy import scrub
from qfsdp_matrix.runner import evidence, lifetime, torch_private
from qfsdp_matrix.runner.messages import Begin, Do, HostSpec, Join, Reply, Stage
from qfsdp_matrix.runner.process_state import Snapshot
from qfsdp_matrix.runner.transport import uncarried_dtype
from qfsdp_matrix.runner.warm_up import warm_up
from qfsdp_matrix.suite import SubjectError

# torch's compiler, which some ops import when they first run. No backend's code is among these.
_SLOW_TO_IMPORT = ("torch._inductor", "torch._functorch", "torch._dynamo", "functorch", "sympy")


def preload(spec: HostSpec) -> type[Adapter]:
    """Import the suite and the backend. Only a failure of the latter is the backend's."""
    # A process that has run an op on several threads deadlocks its forks.
    torch.set_num_threads(1)
    lifetime.collect_rarely()
    try:
        suite = plugins.suite()
        if spec.model:
            suite.preload_model(spec.model)
        if spec.launcher == "fork" and spec.scenarios:
            gc.freeze()
            warm_up(spec.scenarios)
    except SubjectError as error:
        assert error.__cause__
        raise error.__cause__ from None  # no backend has been imported yet
    try:
        adapter: type[Adapter] = locators.load(spec.locator)
        adapter().preload(spec.device)
        for module in spec.modules:
            importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise SubjectError from error
    gc.freeze()
    return adapter


def failure(error: BaseException) -> Outcome:
    if not isinstance(error, SubjectError):
        return evidence.from_exception(error, ours=True)
    if error.earlier:
        return error.earlier.model_copy(update={"message": scrub(error.earlier.message)})
    assert error.__cause__
    outcome = evidence.from_exception(error.__cause__)
    outcome.metrics = dict(error.metrics)
    if dtype := uncarried_dtype(error.__cause__):
        outcome.status = "untested"
        outcome.message = f"gloo cannot carry {dtype}, even as a plain tensor\n{outcome.message}"
    return outcome


def collectives(device: str, cpu_too: bool) -> str:
    """The backend of a process group. NCCL carries no tensor that is offloaded to the CPU."""
    if device != "cuda":
        return "gloo"
    return "cpu:gloo,cuda:nccl" if cpu_too else "nccl"


class Rank:
    def __init__(
        self, link: Connection, spec: HostSpec, seat: int, snapshot: Snapshot | None
    ) -> None:
        """A forked rank is given the snapshot of its parent, which has loaded the adapter."""
        self._link, self._spec, self._seat, self._snapshot = link, spec, seat, snapshot
        self._adapter = snapshot.adapter if snapshot else None
        self._stage = ("", False)

    def serve(self) -> None:
        modules = len(sys.modules)
        while True:
            command = self._link.recv()
            try:
                reply = self._obey(command)
            except BaseException as error:
                # Leaving now would bury the cause under the peers' transport errors.
                outcome = failure(error)
                lost, spoiled = evidence.is_transport(outcome), evidence.is_sticky(outcome)
                reply = Reply(self._rank, outcome, True, lost, damaged=spoiled and not lost)
            new, modules = list(sys.modules)[modules:], len(sys.modules)
            imported = tuple(name for name in new if name.startswith(_SLOW_TO_IMPORT))
            self._link.send(replace(reply, imported=imported))

    def _obey(self, command: Begin | Join | Do) -> Reply:
        if isinstance(command, Begin):
            self._begin(command)
        elif isinstance(command, Join):
            self._join(command)
        elif command.action == "prepare":
            self._trial.prepare(command.check)
        elif command.action == "run":
            outcome = self._trial.run(command.check)
            outcome.message = scrub(outcome.message)  # a verdict may quote a library
            return Reply(self._rank, outcome)
        else:
            return Reply(self._rank, damaged=self._leave())
        return Reply(self._rank)

    def _begin(self, command: Begin) -> None:
        self._job, self._rank = command.job, command.ranks[self._seat]
        self._stage = ("", False)
        if self._adapter is None:
            self._announce("import", True)
            self._adapter = preload(self._spec)
        self._device = torch.device("cpu")
        if self._spec.device == "cuda":
            self._device = torch.device("cuda", self._seat % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
        if self._spec.launcher == "pool" and self._snapshot is None:
            self._snapshot = Snapshot(self._adapter)
        adapter = self._adapter()
        recipe = plugins.recipe_named(adapter.recipes, self._job.case.recipe)
        self._trial = plugins.suite().trial(
            self._job, self._rank, adapter, recipe, self._device, self._announce
        )

    def _announce(self, stage: str, shared: bool) -> None:
        if (stage, shared) != self._stage:
            self._stage = stage, shared
            self._link.send(Stage(self._rank, stage, shared))

    def _join(self, command: Join) -> None:
        # The worker's deadline must come first: it can tell which rank is stuck.
        timeout = timedelta(seconds=command.timeout * 2 + 60)
        store = dist.TCPStore(*command.address, timeout=timeout, wait_for_workers=False)
        on_gpu = self._device.type == "cuda"
        dist.init_process_group(
            collectives(self._device.type, command.cpu_too),
            store=dist.PrefixStore(command.prefix, store),
            rank=self._rank,
            world_size=self._job.ranks,
            timeout=timeout,
            device_id=self._device if on_gpu else None,
        )

    def _leave(self) -> bool:
        """Forget the job, and say whether it damaged this process."""
        del self._trial
        if dist.is_initialized():
            dist.destroy_process_group()
        torch_private.forget_process_group()
        gc.collect()
        gc.freeze()
        return self._snapshot is None or self._snapshot.changed()
