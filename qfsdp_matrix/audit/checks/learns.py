"""Does the optimizer move what the job means to train?"""

from .verdict import Job, Verdict, naming

_EFFECT = "These steps train nothing, or only a part of what they should."
_CURE = "Build the optimizer after sharding and quantizing, from every parameter that trains."
FINDINGS: dict[tuple[str, int | None], str] = {
    ("modelopt", 2): "modelopt/int4_compressed/fsdp2/after/base/w2/backward"
}


def judge(job: Job) -> Verdict:
    rates = job.first.learning_rates
    if job.first.never_stepped:
        verdict = job.everywhere("fail", "the job has ended, and its optimizer never stepped")
        return verdict.advised(_EFFECT, "Call optimizer.step(), and accumulate over fewer batches.")
    if not job.first.optimizer:
        return Verdict("n/a", "no optimizer has stepped")
    if not rates:
        return Verdict("unknown", "the optimizer has not stepped yet")
    models = [(rank.rank, model) for rank in job.ranks for model in rank.models]
    not_finite = [(rank, model.not_finite) for rank, model in models]
    if nan := naming("fail", "training has put NaN or infinity in {}", not_finite):
        cure = "Lower the learning rate, and use bfloat16 in place of float16."
        return nan.advised("What this job saves will be of no use.", cure)
    moves, strays = any(model.moved for _, model in models), any(r.strays for r in job.ranks)
    left_out = [(rank, model.left_out) for rank, model in models]
    stale = naming("fail", "no optimizer holds {} of the model that get gradients", left_out)
    if stale and (moves or strays):  # otherwise it may train master weights, at a rate of zero
        return stale.advised(_EFFECT, _CURE, job.finding(FINDINGS))
    if moves:
        return _same_batches(job) or Verdict("pass", "the trained parameters move, and are finite")
    if not any(model.trainable for _, model in models):
        verdict = job.everywhere("fail", "every parameter of the model is frozen")
        cure = "Set requires_grad after sharding and quantizing, and then build the optimizer."
        return verdict.advised(_EFFECT, cure, job.finding(FINDINGS))
    if not any(rates) or rates[-1] > rates[0] > 0 or (rates[-1] > rates[0] and rates[-1] < 1e-6):
        return Verdict("unknown", "nothing has moved yet, at so small a learning rate")
    verdict = job.everywhere("fail", "the optimizer steps, and no parameter of the model moves")
    return verdict.advised(_EFFECT, _CURE, job.finding(FINDINGS))


def _same_batches(job: Job) -> Verdict | None:
    first = next((model for model in job.models if model.batches), None)
    if first is None:
        return None
    index = job.models.index(first)
    peers = [m for _, i, m in job.each_model() if i == index and m.first_peer == first.first_peer]
    if len(peers) < 2 or any(model.batches != first.batches for model in peers):
        return None
    return Verdict("warn", "the parameters move, but every rank reads the same batches").advised(
        "More ranks add no data to a step.", "Give the data loader a DistributedSampler."
    )
