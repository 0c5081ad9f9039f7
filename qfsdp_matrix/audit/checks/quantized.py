"""Are the frozen weights of a quantized model still quantized?"""

from .verdict import Job, Verdict

_EFFECT = "The model takes far more memory than a quantized one should."


def judge(job: Job) -> Verdict:
    for model, size in job.sizes():
        if model.grown.count:
            reason = f"{model.grown.count} quantized layers hold floats since they were sharded"
            cure = job.fix_or("Quantize it with a library whose weights stay packed.")
            return job.everywhere("fail", reason, model.grown).advised(_EFFECT, cure)
        if model.from_quantized_files and size["floats"] and not size["codes"]:
            reason = "its checkpoint is quantized, but it was dequantized as it loaded"
            return job.everywhere("fail", reason, model.floats).advised(
                _EFFECT,
                "Load it on a device and with the kernels that its format needs, or quantize the "
                "float model with bitsandbytes or torchao.",
            )
        if size["codes"] and (share := size["floats"] / (size["floats"] + size["codes"])) > 0.5:
            reason = f"{share:.0%} of the frozen weights' bytes are still float"
            return job.everywhere("fail", reason, model.floats).advised(
                _EFFECT,
                "For fused experts, load the model with "
                "qfsdp_matrix.shardable.from_pretrained(..., quantize_experts=True).",
            )
    if not any(size["codes"] for _, size in job.sizes()):
        return Verdict("n/a", "the model stores no quantized weights")
    return Verdict("pass", "most of the frozen weights are stored quantized")
