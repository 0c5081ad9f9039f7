"""SGD and AdamW move the parameters as they move the reference's; the rest stays intact.

Each step starts from the reference's weights. Otherwise a last-bit difference after one step
flips a rounding in the next, and a right model drifts away.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import building, tensors
from ..check import Check
from ..setups import Setup
from ..subjects import Subject
from ..verdict import Verdict, distance
from .backward import NEGLIGIBLE

STEPS = ("SGD", "SGD", "AdamW", "AdamW")
_STRIDE = 0.1  # of the weights' size, so that a step dwarfs an 8-bit weight's rounding
_NOISE_MARGIN = 2
_TOO_NOISY = 0.9  # at 1, a step that did nothing would pass


@dataclass
class Training:
    options: list[dict[str, float]] = field(default_factory=list)
    starts: list[dict[str, Tensor]] = field(default_factory=list)
    ends: list[dict[str, Tensor]] = field(default_factory=list)
    noise: list[dict[str, float]] = field(default_factory=list)
    ties: list[list[str]] = field(default_factory=list)
    disturbed: list[str] = field(default_factory=list)
    """Frozen parameters that changed."""

    def update(self, step: int, name: str) -> Tensor | None:
        """Worked out when asked for, since each copy kept is the size of the model."""
        start, end = self.starts[step].get(name), self.ends[step].get(name)
        if start is None or end is None or start.shape != end.shape:
            return None
        return end.float() - start.float()

    def updates(self, step: int) -> Iterator[tuple[str, Tensor]]:
        for name in self.starts[step]:
            if (update := self.update(step, name)) is not None:
                yield name, update


def _options(
    kind: str, weights: dict[str, Tensor], gradients: dict[str, Tensor]
) -> dict[str, float]:
    """Sized anew for each step, since steps this long change the gradients' scale."""

    def sizes(named: dict[str, Tensor]) -> list[float]:
        return [tensors.rms([t]) for t in named.values() if t.ndim > 1] or [
            tensors.rms(named.values())
        ]

    weight = statistics.median(sizes(weights))
    # For the matrix with the weakest gradient, as long as the others stay in range.
    gradient = max(min(sizes(gradients)), tensors.rms(gradients.values()) / 4) or 1.0
    if kind == "SGD":
        return {"lr": _STRIDE * weight / gradient}
    # With its usual epsilon, AdamW's first step is the sign of the gradient: unstable near zero,
    # and blind to the gradient's size.
    return {"lr": 3 * _STRIDE * weight, "eps": gradient / 2}


def _frozen(subject: Subject) -> dict[str, dict[str, Tensor]]:
    return {n: tensors.snapshot(p) for n, p in subject.parameters().items() if not p.requires_grad}


def _sharing(weights: dict[str, Tensor], kept: dict[str, Tensor]) -> dict[str, Tensor]:
    return {n: kept[n] if n in kept and torch.equal(w, kept[n]) else w for n, w in weights.items()}


def _train(setup: Setup, subject: Subject, guide: Training | None, seed: int = 0) -> Training:
    run = Training()
    optimizers, frozen = {}, {}
    # Users make the optimizer before the first forward, from the parameters as they are then.
    trainable = [p for p in subject.model.parameters() if p.requires_grad]
    torch.manual_seed(seed)
    for step, kind in enumerate(STEPS):
        last = run.ends[-1] if step else {}
        if step:
            subject.set_weights(
                guide.starts[step] if guide else {n: setup.rounded(w) for n, w in last.items()}
            )
        subject.backward(step)
        known = guide.starts[step] if guide and step and not guide.noise else None
        run.starts.append(start := known or _sharing(subject.weights(), last))
        if step == 0:
            frozen = _frozen(subject)
        options = guide.options[step] if guide else _options(kind, start, subject.gradients())
        run.options.append(options)
        if kind not in optimizers:
            make = setup.library.optimizer(kind)
            optimizers[kind] = make(trainable, **options)
        optimizers[kind].param_groups[0].update(options)
        optimizers[kind].step()
        run.ends.append(subject.weights())
    now = _frozen(subject)
    run.disturbed = [n for n in frozen if not tensors.same_leaves(frozen[n], now.get(n, {}))]
    run.ties = subject.structure()[1]
    return run


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def expect(setup: Setup) -> tuple[Training, list[list[str]]]:
    run = _train(setup, building.reference(setup), None)
    after = _random_state(setup.device)
    torch.manual_seed(0)
    if not torch.equal(after, _random_state(setup.device)):
        # The recipe rounds at random. How far it lands from itself is the noise.
        run.noise = [{}]
        again = _train(setup, building.reference(setup), run, seed=1)
        run.noise = [
            {
                name: distance(theirs, ours)
                for (name, ours), (_, theirs) in zip(run.updates(n), again.updates(n), strict=True)
            }
            for n in range(len(STEPS))
        ]
        # Setting such weights rounds them again, so a later step's noise reaches every parameter.
        run.noise[1:] = [dict.fromkeys(step, max(step.values())) for step in run.noise[1:]]
    # Untying a frozen weight changes no number. Untying a trainable one changes the model.
    return run, building.float_model(setup).structure()[1] if setup.library.trainable else []


def verify(setup: Setup, expected: tuple[Training, list[list[str]]], verdict: Verdict) -> None:
    reference, float_ties = expected
    subject = building.sharded(setup)
    with setup.under_test():
        actual = _train(setup, subject, reference)

    for names in (*reference.ties, *float_ties):
        if not any({*names} <= {*group} for group in actual.ties):
            detail = f"{' and '.join(names)} are no longer one parameter"
            if names in reference.ties:
                verdict.wrong("a tie is broken", detail)
            else:
                verdict.wrong("a tie is broken, without FSDP too", detail, "reference")
    for name in actual.disturbed:
        verdict.wrong("a frozen weight changed", f"{name} has other bits after {len(STEPS)} steps")
    for step, kind in enumerate(STEPS):
        floor = NEGLIGIBLE * tensors.rms(update for _, update in reference.updates(step))
        if floor == 0:
            verdict.wrong("nothing learns", f"{kind} moves no weight without FSDP", "reference")
            continue
        for name, update in reference.updates(step):
            what = f"the update of {name} in step {step + 1} ({kind})"
            if (got := actual.update(step, name)) is None:
                verdict.wrong("other parameters are trainable", f"{name} does not train as a whole")
                continue
            # An update is a difference of two rounded weights.
            size = tensors.rms([reference.starts[step][name]]) / max(tensors.rms([update]), floor)
            allowed = setup.gradient_tolerance + torch.finfo(setup.library.dtype).eps * size
            if reference.noise:
                allowed = max(allowed, _NOISE_MARGIN * reference.noise[step][name])
            if allowed > _TOO_NOISY and tensors.rms([update]) > floor:
                verdict.untested(f"{what} is lost in the reference's own rounding noise")
            cause = "an update differs from the reference"
            verdict.compare(cause, what, got, update, allowed, floor)


CHECK = Check(
    expect,
    verify,
    explained_by=("forward", "backward"),
    # It keeps the weights of every step, for the reference and for the sharded model.
    bytes_per_parameter=(24, 80),
    gradients=True,
)
