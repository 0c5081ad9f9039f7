"""Reads and writes results.json, in its full form and as a compact record."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.results import ids, packing
from qfsdp_matrix.results.cells import FORMAT, Cell, Outcome, Results
from qfsdp_matrix.results.signatures import by_signature
from qfsdp_matrix.results.upgrade import upgrade

NAME = "results.json"
JOURNAL = "cells.jsonl"
MAX_BYTES = 512 * 2**20
_CODE = ("scripts", "snippets")
# What a record keeps once, for all the cells that fail alike.
_OUTCOME = {*Outcome.model_fields, "finding"} - {"traceback", "metrics", "seconds"}


def load(path: Path) -> Results:
    """Read a results file or its folder, with any cells that a killed run left in its journal."""
    file = path / NAME if path.is_dir() else path
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UsageError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB for results")
        data = json.loads(file.read_bytes())
        version = data["format"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its format is {version!r}")
        if version > FORMAT:
            raise UsageError(
                f"{file} has format {version}, newer than this release reads ({FORMAT});"
                " upgrade qfsdp-matrix"
            )
        results = Results.model_validate(_expand(data) if "cases" in data else data)
        journal = file.with_name(JOURNAL)
        if not results.complete and file.name == NAME and journal.exists():
            # What follows the last newline was cut off by the kill.
            later = map(Cell.model_validate_json, journal.read_bytes().split(b"\n")[:-1])
            results.cells = list({cell.id: cell for cell in (*results.cells, *later)}.values())
        upgrade(results)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "top level"
        raise UsageError(f"{file} is damaged: {place}: {first['msg']}") from None
    except KeyError as error:
        raise UsageError(f"{file} is damaged, or not a results file: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{file} is damaged, or not a results file: {error}") from None
    return results


def save(results: Results, file: Path) -> None:
    cells = (cell.model_dump_json() for cell in results.cells)
    code = {name: _table(getattr(results, name)) for name in _CODE}
    _write(file, results, {"cells": _block("[]", cells), **code})


def save_record(results: Results, file: Path) -> None:
    """Write the form that is kept in git: a line for each case, with no timings or noise.

    It keeps every status and message, one traceback for each finding, and every metric but the
    distance from the reference of a cell that passed.
    """
    cases: dict[str, dict[str, Any]] = {}
    outcomes = {}
    for cell in results.cells:
        metrics = dict(cell.metrics)
        entry: Any = "pass"
        if cell.status == "pass":
            metrics.pop("error", None)
        else:
            outcome = cell.model_dump(include=_OUTCOME, exclude_defaults=True)
            entry = f"{cell.status}:{hashlib.sha256(repr(outcome).encode()).hexdigest()[:8]}"
            outcomes[entry] = outcome
        case = ids.case_id(cell.id)
        cases.setdefault(case, {})[cell.check] = [entry, metrics] if metrics else entry
    groups = by_signature(results.cells, results.run.roles)
    stacks = {signature: cells[0].traceback for signature, cells in groups.items()}
    tables: dict[str, dict[str, Any]] = {"cases": cases, "outcomes": outcomes, "tracebacks": stacks}
    lines: dict[str, int] = {}
    tables |= {name: packing.pack(getattr(results, name), lines) for name in _CODE}
    blocks = {name: _table(table) for name, table in tables.items()}
    _write(file, results, blocks | {"lines": _block("[]", map(json.dumps, lines))})


def _expand(record: dict[str, Any]) -> dict[str, Any]:
    outcomes = record.pop("outcomes") | {"pass": {"status": "pass"}}
    stacks = record.pop("tracebacks")
    cells = []
    for case, checks in record.pop("cases").items():
        for check, entry in checks.items():
            key, metrics = (entry, {}) if isinstance(entry, str) else entry
            stack = stacks.get(outcomes[key].get("finding"), "")
            cells.append(
                {"id": f"{case}/{check}", "metrics": metrics, "traceback": stack, **outcomes[key]}
            )
    lines = record.pop("lines", [])
    code = {name: packing.unpack(record.get(name, {}), lines) for name in _CODE}
    return record | code | {"cells": cells}


def _table(table: dict[str, Any]) -> str:
    return _block("{}", (f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)))


def _block(brackets: str, lines: Iterable[str]) -> str:
    return brackets[0] + "\n" + ",\n".join(lines) + "\n" + brackets[1]


def _write(file: Path, results: Results, blocks: dict[str, str]) -> None:
    head = results.model_dump(mode="json", exclude={"cells", *_CODE})
    parts = {key: json.dumps(value) for key, value in head.items()} | blocks
    draft = file.with_name(f".qfsdp-draft-{file.name}")
    lines = (f"{json.dumps(key)}: {text}" for key, text in parts.items())
    draft.write_text(_block("{}", lines) + "\n", encoding="utf-8")
    draft.replace(file)
