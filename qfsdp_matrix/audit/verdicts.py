"""Compares what the ranks have written, and makes audit.json of it."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

FORMAT = 1
Record = dict[str, Any]


def rank_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("rank-*.json") if path.stem[5:].isdigit()]


def read_ranks(folder: Path) -> list[Record]:
    """Raises ValueError for a file that no rank of this release has written."""
    records = []
    for path in sorted(rank_files(folder), key=lambda path: path.stat().st_mtime):
        try:
            record = json.loads(path.read_bytes())
            version, _, _ = record["format"], record["rank"], record["models"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a rank's record; move it out of that folder") from None
        if version != FORMAT:
            raise ValueError(f"{path} has format {version}; upgrade qfsdp-matrix to read it")
        records.append(record)
    # An earlier job in this folder may have had more ranks.
    current = [record for record in records if record["world"] == records[-1]["world"]]
    return sorted(current, key=lambda record: record["rank"])


def judge(records: list[Record]) -> Record:
    world = records[0]["world"] if records else 0
    seen = [record for record in records if record["models"]]
    stepped = sum(record["steps"] > 0 for record in seen)
    if fault := next((record["fault"] for record in records if "fault" in record), None):
        gap = f"the audit itself failed ({fault}), and let the job run on"
    else:
        gap = f"only {stepped} of {world} ranks made a step" if stepped else "no step was seen"
    checks = {}
    for name, check in CHECKS.items():
        checks[name] = check(seen) if seen else _verdict("unknown", gap)
        if stepped < world and checks[name]["status"] != "fail":
            checks[name] = _verdict("unknown", gap)
    models = [model for record in seen[:1] for model in _judged(record)]
    return {
        "format": FORMAT,
        "ranks": world,
        "steps": min((record["steps"] for record in seen), default=0),
        "fsdp": next((model["fsdp"] for model in models if model["fsdp"]), None),
        "packages": sorted({name for model in models for name in model["packages"]}),
        "checks": checks,
    }


def _verdict(status: str, reason: str, **more: Any) -> Record:
    return {"status": status, "reason": reason} | more


def _judged(record: Record) -> list[Record]:
    """A model that is left whole beside a sharded one, such as a teacher, is left so on purpose."""
    largest = max(record["models"], key=lambda model: model["bytes"].get("model", 0))
    return [model for model in record["models"] if model["parallel"]] or [largest]


def _naming(status: str, text: str, found: Iterable[tuple[int, list[str]]]) -> Record | None:
    """`found` has each rank's names. In `text`, {} stands for how many tensors they are."""
    by_rank = [(rank, names) for rank, names in found if names]
    if not by_rank:
        return None
    names = list(dict.fromkeys(name for _, names in by_rank for name in names))
    ranks = sorted({rank for rank, _ in by_rank})
    reason = text.format(f"{len(names)} tensor{'s' * (len(names) > 1)}")
    return _verdict(status, reason, tensors=names[:2], count=len(names), ranks=ranks)


def _listed(
    seen: list[Record], key: str, traced: bool | None = None
) -> list[tuple[int, list[str]]]:
    models = [(record["rank"], model) for record in seen for model in _judged(record)]
    return [(rank, model[key]) for rank, model in models if traced in (None, model["traced"])]


def _sizes(seen: list[Record]) -> list[tuple[Record, Counter[str]]]:
    """Each model of the first rank, and its sizes on an average rank."""
    totals: list[Counter[str]] = [Counter() for _ in _judged(seen[0])]
    for record in seen:
        for total, model in zip(totals, _judged(record), strict=False):
            total.update(model["bytes"])
    means = [Counter({key: size // len(seen) for key, size in t.items()}) for t in totals]
    return list(zip(_judged(seen[0]), means, strict=True))


def _readable(size: float) -> str:
    unit = next((u for u, least in (("GiB", 2**30), ("MiB", 2**20)) if size >= least), "KiB")
    return f"{size / {'GiB': 2**30, 'MiB': 2**20, 'KiB': 2**10}[unit]:,.1f} {unit}"


def _sharded(seen: list[Record]) -> Record:
    world, sizes = seen[0]["world"], _sizes(seen)
    held = max(sum(model["bytes"].get("held", 0) for model in _judged(r)) for r in seen)
    share = sum(s["model"] // (m["ways"] if m["ways"] > 1 else world) for m, s in sizes)
    figures = {"bytes_held": held, "bytes_share": share}
    holds = f"a rank holds {_readable(held)}, and its share is {_readable(share)}"
    for model, size in sizes if world > 1 else ():
        for part, total, what in (
            ("whole", "model", "the model's bytes"),
            ("whole_codes", "codes", "the quantized weights"),
        ):
            if size[part] > size[total] / 2 and size[total] > size["model"] / 100:
                reason = (
                    f"{size[part] / size[total]:.0%} of {what} are whole on every rank: {holds}"
                )
                named = {"tensors": model["whole"]["examples"], "count": model["whole"]["count"]}
                return _verdict("fail", reason, ranks=[r["rank"] for r in seen], **named, **figures)
    return _verdict("pass", holds if world > 1 else f"there is one rank: {holds}", **figures)


def _quantized(seen: list[Record]) -> Record:
    stored = [(model, size) for model, size in _sizes(seen) if size["codes"]]
    for model, size in stored:
        if (share := size["floats"] / (size["floats"] + size["codes"])) > 0.5:
            reason = f"{share:.0%} of the frozen weights' bytes are still float"
            named = {"tensors": model["floats"]["examples"], "count": model["floats"]["count"]}
            return _verdict("fail", reason, ranks=[record["rank"] for record in seen], **named)
    if not stored:
        return _verdict("pass", "the model stores no quantized weights")
    return _verdict("pass", "most of the frozen weights are stored quantized")


def _intact(seen: list[Record]) -> Record:
    cast = "the packed codes in {} are cast as if they were numbers"
    rewritten = "the gather rewrites NaN patterns among the packed codes in {}"
    unseen = "the gather of {} of codes in 16-bit floats could not be watched"
    return (
        _naming("fail", cast, _listed(seen, "cast"))
        or _naming("fail", rewritten, _listed(seen, "rewritten"))
        or _naming("unknown", unseen, _listed(seen, "not_compared"))
        or _verdict("pass", "no packed codes are cast or rewritten")
    )


def _ranks_agree(seen: list[Record]) -> Record:
    first: dict[tuple[int, int, str], str] = {}
    differing: dict[bool, list[tuple[int, list[str]]]] = {True: [], False: []}
    for record in seen:
        for index, model in enumerate(_judged(record)):
            peers, digests = model["first_peer"], model["digests"].items()
            names = [
                n for n, digest in digests if first.setdefault((index, peers, n), digest) != digest
            ]
            differing[model["traced"]].append((record["rank"], names))
    read = "the forward reads {} that should be the same on all ranks, and are not"
    held = "the ranks differ in {}, which the compiled forward may or may not read"
    return (
        _naming("fail", read, differing[True])
        or _naming("unknown", held, differing[False])
        or _verdict("pass", "what is not sharded is the same on all ranks")
    )


def _learns(seen: list[Record]) -> Record:
    if not any(record["optimizer"] for record in seen):
        return _verdict("pass", "the job has no optimizer")
    models = [model for record in seen for model in record["models"]]
    rates, strays = seen[0]["learning_rates"], any(record["strays"] for record in seen)
    left_out = [(r["rank"], model["left_out"]) for r in seen for model in r["models"]]
    stale = "the optimizer holds parameters that the model has no longer, so {} never move"
    if strays and rates and (verdict := _naming("fail", stale, left_out)):
        return verdict
    if any(model["moved"] for model in models):
        return _verdict("pass", "the trained parameters move")
    ranks = [record["rank"] for record in seen]
    if rates and not any(model["trainable"] for model in models):
        return _verdict("fail", "every parameter of the model is frozen", ranks=ranks)
    if not any(rates) or rates[-1] > rates[0] > 0 or (rates[-1] > rates[0] and rates[-1] < 1e-6):
        return _verdict("unknown", "nothing has moved yet, at so small a learning rate")
    return _verdict("fail", "the optimizer steps, and no parameter of the model moves", ranks=ranks)


def _saved(seen: list[Record]) -> Record:
    lost = "the forward reads {} that the state dict lacks"
    held = "the state dict lacks {}, which the compiled forward may or may not read"
    if any(model["fsdp"] == 1 for model in _judged(seen[0])):
        doubt = (
            "FSDP1's state dict is a collective, so {} beside the parameters were not looked for"
        )
    else:
        doubt = "the state dict has no copy of {}, but may hold them in another form"
    return (
        _naming("fail", lost, _listed(seen, "lost", traced=True))
        or _naming("unknown", held, _listed(seen, "lost", traced=False))
        or _naming("unknown", doubt, _listed(seen, "maybe_lost"))
        or _verdict("pass", "the state dict has all that the forward reads")
    )


CHECKS: dict[str, Callable[[list[Record]], Record]] = {
    "sharded": _sharded,
    "quantized": _quantized,
    "intact": _intact,
    "ranks_agree": _ranks_agree,
    "learns": _learns,
    "saved": _saved,
}
