"""Does each rank hold only its share?"""

from dataclasses import replace

from .verdict import Job, Verdict, judged

FINDINGS: dict[tuple[str, int | None], str] = {
    ("bitsandbytes", 2): "bitsandbytes/nf4/fsdp2/before/accelerate/w2/memory",
    ("torchao", 1): "torchao/float8_all_gather/fsdp1/before/base/w2/memory",
    ("optimum", None): "quanto/int8/fsdp2/before/base/w2/memory",
}


def judge(job: Job) -> Verdict:
    world = job.first.world
    held = max(sum(model.bytes.get("held", 0) for model in judged(rank)) for rank in job.ranks)
    share = sum(
        (size["model"] - size["growth"]) // (model.ways if model.ways > 1 else world)
        for model, size in job.sizes()
    )
    holds = f"a rank holds {_readable(held)}, and its share is {_readable(share)}"
    verdict = _judge(job, holds) if world > 1 else Verdict("n/a", f"there is one rank: {holds}")
    return replace(verdict, figures={"bytes_held": held, "bytes_share": share})


def _judge(job: Job, holds: str) -> Verdict:
    advice = "More ranks will not make this model fit.", _cure(job), job.finding(FINDINGS)
    for model, size in job.sizes():
        for part, total, what in (
            ("whole", "model", "the model's bytes"),
            ("whole_codes", "codes", "the quantized weights"),
        ):
            if size[part] > size[total] / 2 and size[total] > size["model"] / 100:
                reason = (
                    f"{size[part] / size[total]:.0%} of {what} are whole on every rank: {holds}"
                )
                return job.everywhere("fail", reason, model.whole).advised(*advice)
        if size["growth"] > size["model"] / 5:
            reason = f"the quantized layers have grown since they were sharded: {holds}"
            return job.everywhere("fail", reason, model.grown).advised(
                "The model needs more ranks than its size calls for.", *advice[1:]
            )
    if blocks := max(model.blocks_in_one_unit for model in job.models):
        return Verdict("warn", f"{blocks} blocks lie in one FSDP unit, though {holds}").advised(
            "Each step gathers most of the model at once.",
            "Call fully_shard on each block, or give FSDP1 an auto_wrap_policy. For Trainer, pass "
            'fsdp="full_shard auto_wrap".',
        )
    return Verdict("pass", holds)


def _cure(job: Job) -> str:
    if job.fsdp is None:
        return "The job does not use FSDP. Have its launcher or its script shard the model."
    if job.fsdp == 1 and any(model.trains_quantized for model in job.models):
        return "FSDP1 cannot shard quantized weights that train. Use FSDP2."
    return job.fix_or("Quantize before sharding, and keep those layers among FSDP's parameters.")


def _readable(size: float) -> str:
    unit = next((u for u, least in (("GiB", 2**30), ("MiB", 2**20)) if size >= least), "KiB")
    return f"{size / {'GiB': 2**30, 'MiB': 2**20, 'KiB': 2**10}[unit]:,.1f} {unit}"
