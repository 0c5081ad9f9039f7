"""Did a checkpoint that the job loaded reach its trained parameters and its optimizer?"""

from .verdict import Job, Verdict, naming

_CURE = "Load on every rank with torch.distributed.checkpoint and set_state_dict."


def judge(job: Job) -> Verdict:
    if job.first.format == 1:
        return Verdict("unknown", "the release that wrote these files watched no load")
    seen = {rank.rank: rank.storage for rank in job.ranks}
    cure = job.fix_for_adapters_or(_CURE)
    dropped = [(rank, storage.dropped) for rank, storage in seen.items()]
    verdict = naming("fail", "the loaded checkpoint has {} that the model did not take", dropped)
    is_restored = any(storage.restored for storage in seen.values())
    if not verdict and is_restored and (left := [r for r, s in seen.items() if not s.restored]):
        if job.is_running:
            return Verdict("unknown", "not every rank has loaded the trained parameters yet")
        verdict = Verdict("fail", "only some ranks have loaded the trained parameters", ranks=left)
    if verdict:
        return verdict.advised("Training goes on from other weights than the checkpoint's.", cure)
    if empty := [rank for rank, storage in seen.items() if storage.optimizer_restored is False]:
        verdict = Verdict("fail", "the optimizer was loaded, and has no moments", ranks=empty)
        return verdict.advised("The resumed run goes another way than the first would have.", cure)
    has_optimizer = any(storage.optimizer_restored for storage in seen.values())
    what = ["the trained parameters"] * is_restored + ["the optimizer's moments"] * has_optimizer
    if not what:
        return Verdict("n/a", "no checkpoint was loaded into the sharded model")
    return Verdict("pass", f"every rank has loaded {' and '.join(what)}")
