"""Makes audit.json of what the ranks have written."""

from dataclasses import asdict
from typing import Any

from .checks import CHECKS
from .checks.verdict import Job, Verdict
from .record import FORMAT, Rank

Audit = dict[str, Any]

_NOT_REACHED = (
    "No rank has written here. If the job ran, then it joined no process group, or its workers "
    "did not get the audit's PYTHONPATH: a launch script may set its own, and Ray starts them "
    'elsewhere. Then begin the script with "from qfsdp_matrix import audit; audit.watch(FOLDER)", '
    "and run qfsdp-matrix audit --out FOLDER afterwards."
)


def judge(records: list[Rank], is_running: bool = False) -> Audit:
    seen = [record for record in records if record.models]
    job, gap = Job(seen, is_running) if seen else None, _gap(records)
    checks = {}
    for name, check in CHECKS.items():
        verdict = check(job) if job else None
        if verdict is None or (gap and verdict.status != "fail"):
            verdict = Verdict("unknown", "the job was not seen whole")
        fields = {key: value for key, value in asdict(verdict).items() if value is not None}
        if verdict.cure:
            fields["finding"] = verdict.finding
        del fields["figures"]
        checks[name] = fields | verdict.figures
    return {
        "format": FORMAT,
        "ranks": records[0].world if records else 0,
        "steps": min((record.steps for record in seen), default=0),
        "trained": bool(job and job.first.learning_rates),
        "gap": gap,
        "fsdp": job.fsdp if job else None,
        "packages": job.packages if job else [],
        "checks": checks,
    }


def _gap(records: list[Rank]) -> str | None:
    """Why nothing can pass."""
    if not records:
        return _NOT_REACHED
    world = records[0].world
    if fault := next((record.fault for record in records if record.fault), None):
        return f"The audit itself failed ({fault}), and let the job run on."
    if len(records) < world:
        return (
            f"Only {len(records)} of {world} ranks have written here. Give all nodes one shared "
            "folder with --out, or copy their rank files into one and report on it again."
        )
    stepped = sum(record.steps > 0 and bool(record.models) for record in records)
    if stepped < world:
        return f"Only {stepped} of {world} ranks made a step." if stepped else "No step was seen."
    return None


def exit_code(audit: Audit) -> int:
    statuses = {check["status"] for check in audit["checks"].values()}
    if "fail" in statuses:
        return 1
    return 3 if audit["job_status"] or statuses == {"unknown"} else 0
