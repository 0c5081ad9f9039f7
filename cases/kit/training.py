"""Trains the reference, and has the sharded model repeat each of its steps.

Each step starts from the reference's weights. Otherwise a last-bit difference after one step
flips a rounding in the next, and a right model drifts away.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1

from . import building, tensors, weights
from .data import seed_torch
from .drivers import tune
from .setups import Setup
from .subjects import Subject
from .verdict import NEGLIGIBLE, Verdict, distance

_STRIDE = 0.1  # of the weights' size, so that a step dwarfs an 8-bit weight's rounding
_NOISE_MARGIN = 2
_TOO_NOISY = 0.9  # at 1, a step that did nothing would pass
_CLIPPED_TO = 0.5  # of the gradients' norm


class StepPlan(NamedTuple):
    """How to take one step."""

    optimizer: str
    micro_batches: int = 1
    sync: bool = True
    """Otherwise only the last micro-batch's gradients are reduced."""
    clip: bool = False
    after_eval: bool = False
    """The sharded model first runs in eval mode. The reference does not, so it is not spoiled."""


@dataclass
class Step:
    start: dict[str, Tensor]
    end: dict[str, Tensor]
    options: dict[str, float]
    norm: float
    """Of the gradients, before any clipping."""
    noise: dict[str, float] = field(default_factory=dict)
    """How far the reference's update lands from itself, if the recipe rounds at random."""

    def updates(self) -> Iterator[tuple[str, Tensor]]:
        return ((n, update) for n in self.start if (update := self.update(n)) is not None)

    def update(self, name: str) -> Tensor | None:
        """Worked out when asked for, since each copy kept is the size of the model."""
        start, end = self.start.get(name), self.end.get(name)
        if start is None or end is None or start.shape != end.shape:
            return None
        return end.float() - start.float()


def lead(setup: Setup, subject: Subject, plans: Sequence[StepPlan]) -> list[Step]:
    """The reference's steps."""
    steps = list(_train(setup, subject, plans, None))
    after = _random_state(setup.process.device)
    seed_torch(0)
    if setup.recipe.optimizer_state or not torch.equal(after, _random_state(setup.process.device)):
        # A shard's 8-bit state is rounded in other blocks, so the measure is what rounding costs.
        setup = replace(setup, torch_optimizers=setup.recipe.optimizer_state)
        again = _train(setup, building.reference(setup), plans, steps, seed=1, noisy=True)
        for number, (ours, theirs) in enumerate(zip(steps, again, strict=True)):
            pairs = zip(ours.updates(), theirs.updates(), strict=True)
            noise = {name: distance(b, a) for (name, a), (_, b) in pairs}
            # Setting such weights rounds them again, so a later step's noise reaches them all.
            ours.noise = dict.fromkeys(noise, max(noise.values())) if number else noise
    return steps


def follow(
    setup: Setup,
    subject: Subject,
    plans: Sequence[StepPlan],
    guide: list[Step],
    verdict: Verdict,
    settled: Callable[[], None] = lambda: None,
) -> None:
    """Repeat the reference's steps, and compare each. `settled` is called before the first."""
    steps = _train(setup, subject, plans, guide, noisy=bool(guide[0].noise), settled=settled)
    for number, (plan, wanted) in enumerate(zip(plans, guide, strict=True), 1):
        with setup.under_test():
            got = next(steps)
        _compare_step(setup, verdict, plan, number, wanted, got)
        if plan.clip:
            # The norm is summed, and returned, in the gradients' own dtype.
            usual = setup.gradient_tolerance + 2 * torch.finfo(setup.float_dtype).eps
            allowed = max([usual, *wanted.noise.values()])
            norms = torch.tensor(got.norm), torch.tensor(wanted.norm)
            verdict.compare("clipping sees another norm", f"step {number}'s", *norms, allowed)


def _describe(plan: StepPlan) -> str:
    details = {
        "accumulated" if plan.sync else "accumulated under no-sync": plan.micro_batches > 1,
        "after a pass in eval mode": plan.after_eval,
    }
    return ", ".join([plan.optimizer, *(text for text, holds in details.items() if holds)])


def _compare_step(
    setup: Setup, verdict: Verdict, plan: StepPlan, number: int, wanted: Step, got: Step
) -> None:
    which = f"step {number} ({_describe(plan)})"
    # Clipping scales every gradient by one factor, which is rounded to their dtype.
    clipping = torch.finfo(setup.float_dtype).eps if plan.clip else 0.0
    floor = NEGLIGIBLE * tensors.rms(update for _, update in wanted.updates())
    if floor == 0:
        verdict.wrong("nothing learns", f"{which} moves no weight without FSDP", "reference")
        return
    for name, update in wanted.updates():
        what = f"the update of {name} in {which}"
        if (actual := got.update(name)) is None:
            verdict.wrong("other parameters are trainable", f"{name} does not train as a whole")
            continue
        # An update is a difference of two rounded weights.
        size = tensors.rms([update])
        rounding = torch.finfo(wanted.start[name].dtype).eps * tensors.rms([wanted.start[name]])
        allowed = setup.gradient_tolerance + max(rounding / max(size, floor), clipping)
        allowed = max(allowed, _NOISE_MARGIN * wanted.noise.get(name, 0))
        if allowed > _TOO_NOISY and size > floor:
            verdict.untested(f"{what} is lost in the reference's own rounding noise")
        cause = "an update differs from the reference"
        verdict.compare(cause, what, actual, update, allowed, floor)


def _train(
    setup: Setup,
    subject: Subject,
    plans: Sequence[StepPlan],
    guide: list[Step] | None,
    seed: int = 0,
    noisy: bool = False,
    settled: Callable[[], None] = lambda: None,
) -> Iterator[Step]:
    optimizers: dict[str, Any] = {}
    # Users make the optimizer before the first forward, from the parameters as they are then.
    trainable = [p for p in subject.model.parameters() if p.requires_grad]
    seed_torch(seed)
    last: dict[str, Tensor] = {}
    for number, plan in enumerate(plans):
        led = guide[number] if guide else None
        if number:
            start = led.start if led else {n: setup.rounded(w) for n, w in last.items()}
            weights.write(subject, start)
            setup.adapter.after_step(subject.model, setup.recipe)
        subject.model.zero_grad()
        if plan.after_eval and not subject.is_reference:
            subject.evaluate(subject.sources[0], ("eval", number))
        subject.backward(number, plan.micro_batches, plan.sync)
        if not (led and number) or noisy:
            start = _sharing(weights.read(subject), last)
        if not number:
            settled()
        if led:
            options, norm = led.options, led.norm
        else:
            gradients = weights.gradients(subject)
            options = _options(plan, start, gradients)
            norm = _norm(subject, gradients)
        if plan.clip:
            seen = _clip(setup, subject, trainable, _CLIPPED_TO * norm)
            norm = seen if led else norm
        if plan.optimizer not in optimizers:
            make = setup.optimizer(plan.optimizer)
            optimizers[plan.optimizer] = subject.driver.optimizer(make, trainable, **options)
        tune(optimizers[plan.optimizer], **options)
        optimizers[plan.optimizer].step()
        setup.adapter.after_step(subject.model, setup.recipe)
        last = weights.read(subject)
        yield Step(start, last, options, norm)


def _norm(subject: Subject, gradients: dict[str, Tensor]) -> float:
    names = {id(p): name for name, p in subject.parameters().items()}.values()  # a tie counts once
    squares = (float(gradients[n].double().square().sum()) for n in names if n in gradients)
    return float(sum(squares) ** 0.5)


def _clip(setup: Setup, subject: Subject, trainable: list[Any], limit: float) -> float:
    """Clip as each FSDP's documentation says, and return the norm that it saw."""
    parallel = "tp" in (setup.sharding.mesh_names or ()) and isinstance(subject.model, FSDP1)
    if not parallel or weights.misfits(subject):
        norm = subject.driver.clip(subject.model, trainable, limit)
        return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    # FSDP1's own call does not know of a tensor-parallel peer, so those users clip by hand.
    total = _norm(subject, weights.gradients(subject))
    torch.nn.utils.clip_grads_with_norm_(trainable, limit, torch.tensor(total))
    return total


def _options(
    plan: StepPlan, start: dict[str, Tensor], gradients: dict[str, Tensor]
) -> dict[str, float]:
    """Sized anew for each step, since steps this long change the gradients' scale."""

    def sizes(named: dict[str, Tensor]) -> list[float]:
        matrices = [tensors.rms([t]) for t in named.values() if t.ndim > 1]
        return matrices or [tensors.rms(named.values())]

    weight = statistics.median(sizes(start))
    # For the matrix with the weakest gradient, as long as the others stay in range.
    gradient = max(min(sizes(gradients)), tensors.rms(gradients.values()) / 4) or 1.0
    gradient *= _CLIPPED_TO if plan.clip else 1
    if plan.optimizer == "SGD":
        return {"lr": _STRIDE * weight / gradient}
    # With its usual epsilon, AdamW's first step is the sign of the gradient: unstable near zero,
    # and blind to the gradient's size.
    return {"lr": 3 * _STRIDE * weight, "eps": gradient / 2}


def _sharing(read: dict[str, Tensor], kept: dict[str, Tensor]) -> dict[str, Tensor]:
    return {n: kept[n] if n in kept and torch.equal(w, kept[n]) else w for n, w in read.items()}


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
