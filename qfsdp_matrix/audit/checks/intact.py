"""Do quantized weights reach their layers bit for bit?"""

from .verdict import Job, Verdict, naming

EFFECT = "These layers compute with other weights than yours."
FINDINGS: dict[tuple[str, int | None], str] = {
    ("bitsandbytes", None): "bitsandbytes/qlora/fsdp2/before/mixed_fp16/w2/forward"
}
REWRITTEN = "bitsandbytes/qlora/fsdp2/before/cuda_copies/w2/forward"


def judge(job: Job) -> Verdict:
    cure = job.fix_or("Freeze these weights, and quantize and cast the model before sharding it.")
    cast = "the packed weights in {} are cast as if they were numbers"
    if verdict := naming("fail", cast, job.listed(lambda model: model.cast)):
        return verdict.advised(EFFECT, cure, job.finding(FINDINGS))
    rewritten = "the gather rewrites NaN patterns among the packed weights in {}"
    if verdict := naming("fail", rewritten, job.listed(lambda model: model.rewritten)):
        return verdict.advised(EFFECT, cure, REWRITTEN)
    unseen = "the gather of {} of packed weights in 16-bit floats could not be watched"
    if verdict := naming("unknown", unseen, job.listed(lambda model: model.not_compared)):
        return verdict
    if any(model.float8_cast for model in job.models):
        return Verdict("unknown", "float8 weights are cast, and computes says whether that matters")
    if not any(size["codes"] > size["whole_codes"] for _, size in job.sizes()):
        return Verdict("n/a", "no quantized weight is gathered")
    return Verdict("pass", "no quantized weight is cast or rewritten")
