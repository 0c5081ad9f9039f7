"""Does what the job saves hold the model?"""

from collections import Counter

from .verdict import Job, Verdict, naming

FINDINGS: dict[tuple[str, int | None], str] = {
    ("bitsandbytes", 2): "bitsandbytes/nf4/fsdp2/before/base/w2/checkpoint",
    ("optimum", 2): "quanto/int8/fsdp2/before/base/w2/state_dict",
}


def judge(job: Job) -> Verdict:
    return (
        _bad_save(job)
        or _lost(job)
        or Verdict("pass", "the state dict has all that the forward reads")
    )


def _bad_save(job: Job) -> Verdict | None:
    if job.first.rank == 0 and job.first.storage.empty_saves:
        cure = 'Call accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT") first.'
        return Verdict(
            "fail", "save_model has returned, and written no weights", ranks=[0]
        ).advised(
            "The trained model is in the checkpoints, if anywhere.", job.fix_for_adapters_or(cure)
        )
    writers = [rank for rank in job.ranks if rank.storage.shards_written]
    files = Counter(file for rank in writers for file in rank.storage.shard_files)
    is_too_few = len(writers) < max(model.ways for model in job.models)
    if (
        writers
        and len(job.ranks) == job.first.world
        and (is_too_few or max(files.values(), default=0) > 1)
    ):
        if job.is_running:
            return Verdict("unknown", "not every rank has saved its own shard yet")
        names, ranks = writers[0].storage.shards_written, [rank.rank for rank in writers]
        return Verdict(
            "fail", "one rank's shard was saved as the whole", names[:1], 1, ranks
        ).advised(
            "The other ranks' parts are lost.",
            "Save with torch.distributed.checkpoint, or gather first with get_model_state_dict and "
            "full_state_dict=True.",
        )
    return None


def _lost(job: Job) -> Verdict | None:
    seen = job.listed(lambda model: model.lost if model.traced else [])
    cure, finding = job.fix_or("Register them as buffers."), job.finding(FINDINGS)
    if job.first.storage.base_saved:
        text = "the job saves its base model, whose state dict lacks {} that the forward reads"
        if verdict := naming("fail", text, seen):
            return verdict.advised("It will load without them, and say nothing.", cure, finding)
    elif verdict := naming("warn", "the forward reads {} that the state dict lacks", seen):
        effect = "Adapters are safe, but a saved base model would load without them."
        return verdict.advised(effect, cure, finding)
    unseen = "the state dict lacks {}, which the compiled forward may or may not read"
    if job.fsdp == 1:
        doubt = (
            "FSDP1's state dict is a collective, so {} beside the parameters were not looked for"
        )
    else:
        doubt = "the state dict has no copy of {}, but may hold them in another form"
    return naming("unknown", unseen, job.listed(lambda model: model.lost)) or naming(
        "unknown", doubt, job.listed(lambda model: model.maybe_lost)
    )
