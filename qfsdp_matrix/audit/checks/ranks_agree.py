"""Is what is not sharded the same on all ranks?"""

from collections.abc import Callable

from ..record import Model
from .verdict import Job, Verdict, naming

FINDINGS: dict[tuple[str, int | None], str] = {
    ("modelopt", None): "modelopt/int4_awq/fsdp2/before/base/w2/forward"
}


def judge(job: Job) -> Verdict:
    read = "the forward reads {} that should be the same on all ranks, and are not"
    if verdict := naming("fail", read, _differing(job, lambda m: m.digests if m.traced else {})):
        return verdict.advised(
            "Each rank runs another model, and a checkpoint will hold only one of them.",
            "Load and calibrate alike on every rank, and add all layers before sharding.",
            job.finding(FINDINGS),
        )
    unseen = "the ranks differ in {}, which the forward may read where that cannot be seen"
    if verdict := naming(
        "unknown", unseen, _differing(job, lambda m: m.digests | m.unread_digests)
    ):
        return verdict
    if job.first.world == 1 or not any(m.digests or m.unread_digests for m in job.models):
        return Verdict("n/a", "no two ranks hold the same tensor whole")
    return Verdict("pass", "what is not sharded is the same on all ranks")


def _differing(job: Job, digests: Callable[[Model], dict[str, str]]) -> list[tuple[int, list[str]]]:
    first: dict[tuple[int, int, str], str] = {}
    found = []
    for rank, index, model in job.each_model():
        own = digests(model).items()
        names = [n for n, d in own if first.setdefault((index, model.first_peer, n), d) != d]
        found.append((rank, names))
    return found
