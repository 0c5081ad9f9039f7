"""Does a sharded quantized layer give what its copy from before sharding gives?"""

from ..record import Comparison
from .intact import EFFECT
from .verdict import Job, Verdict

# Sound jobs agree exactly on a CPU. This leaves room for a GPU kernel that sums in any order.
_TOLERANCE = 0.01


def judge(job: Job) -> Verdict:
    by_layer: dict[tuple[int, int, str], dict[int, Comparison]] = {}
    for rank, index, model in job.each_model():
        for each in model.comparisons:
            by_layer.setdefault((index, model.first_peer, each.layer), {})[rank] = each
    obstacles = []
    for (*_, layer), by_rank in by_layer.items():
        # If the ranks' copies differ, the job has given them all the first one's weights.
        first = next(iter(by_rank.values()))
        valid = {rank: each for rank, each in by_rank.items() if each.digest == first.digest}
        gaps = {r: each.difference for r, each in valid.items() if each.difference is not None}
        # A load may change only one rank's shard.
        changed = [c.obstacle for c in valid.values() if "after sharding" in (c.obstacle or "")]
        if changed or not gaps:
            obstacles.append(f"{layer} could not be compared: {(*changed, first.obstacle)[0]}")
        elif wrong := [rank for rank, gap in gaps.items() if gap > _TOLERANCE]:
            reason = f"a layer's output is off by {max(gaps.values()):.3g} times its right size"
            cure = job.fix_or("Quantize alike on every rank, and shard without mixed precision.")
            return Verdict("fail", reason, [layer], 1, wrong).advised(EFFECT, cure)
    if obstacles:
        return Verdict("unknown", obstacles[0])
    if by_layer:
        return Verdict("pass", "a quantized layer of each kind computes as it did before sharding")
    if job.fsdp and any(size["codes"] for _, size in job.sizes()):
        return Verdict("unknown", "no quantized layer was seen before it was sharded")
    return Verdict("n/a", "FSDP holds no quantized layer")
