"""The data that is embedded in the page: statuses, findings, and what works for each purpose.

The page's script filters, groups and compares these, and chooses what each view shows.
"""

import json
from collections.abc import Sequence
from typing import Any

from qfsdp_matrix.analysis import caveats, matching, questions, recommending, stacks, words, works
from qfsdp_matrix.analysis.findings import Finding, findings, rerun_command, titles
from qfsdp_matrix.analysis.nearest import Neighbours
from qfsdp_matrix.analysis.notes import KNOWN_ERRORS, note_for
from qfsdp_matrix.analysis.tracebacks import squashed
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.report import naming, scripts, verdicts
from qfsdp_matrix.report.text import device_name, plural, stack_line, unfinished, without_fsdp
from qfsdp_matrix.results import ids, packing
from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Results
from qfsdp_matrix.results.ids import Case
from qfsdp_matrix.results.signatures import symptom

_SHOWN = {"status", "stage", "rank", "message", "cause", "frame", "tolerance", "metrics", "blame"}


class _Table:
    """Stores each distinct value once. Ten runs share most of their messages and tracebacks."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._indices: dict[str, int] = {}

    def index(self, value: Any) -> int:
        key = json.dumps(value)
        if key not in self._indices:
            self._indices[key] = len(self.values)
            self.values.append(value)
        return self._indices[key]


class PageData:
    def __init__(self, runs: Sequence[Results]) -> None:
        self._runs = runs
        self._by_id = [{cell.id: cell for cell in run.cells} for run in runs]
        every = dict.fromkeys(cell_id for cells in self._by_id for cell_id in cells)
        self._places = {cell_id: place for place, cell_id in enumerate(every)}
        self._parsed = [ids.parse(cell_id) for cell_id in every]
        cases = dict.fromkeys(case for case, _ in self._parsed)
        self._cases = {case: index for index, case in enumerate(cases)}
        self._outcomes, self._texts = _Table(), _Table()
        self._lines: dict[str, int] = {}

    def whole(self) -> dict[str, Any]:
        runs = [
            self._run(run) | {"key": key, "label": label, "compare": pair}
            for run, (key, label), pair in zip(
                self._runs, naming.names(self._runs), stacks.pairs(self._runs), strict=True
            )
        ]
        spellings, known = words.spellings(list(self._runs)), _Table()
        scenarios = {name for case in self._cases for name in self._scenarios(case)}
        labels = {f"{case.backend}/{case.recipe}": words.for_recipe(case) for case in self._cases}
        return {
            "cells": [[self._cases[case], check] for case, check in self._parsed],
            "cases": [list(vars(case).values()) for case in self._cases],
            "statuses": WORST_FIRST,
            "uses": works.USES,
            "spellings": {text: known.index(vars(word)) for text, word in spellings.items()},
            "words": known.values,
            "longestQuestion": questions.LONGEST,
            "recipes": [[name, labels[name]] for name in words.recipes_of(self._runs)],
            "scenarios": {name: words.for_scenario(name) for name in sorted(scenarios)},
            "errors": [vars(each) | {"pattern": squashed(each.pasted)} for each in KNOWN_ERRORS],
            "outcomes": self._outcomes.values,
            "texts": self._texts.values,
            "lines": list(self._lines),
            "runs": runs,
        }

    def _scenarios(self, case: Case) -> list[str]:
        """Its own, and the same without the cure."""
        rest = ids.combined({*case.scenarios} - {self._runs[0].run.roles.cure})
        return list(filter(None, [case.scenario, rest]))

    def _run(self, run: Results) -> dict[str, Any]:
        every, found = works.assess(run), findings(run)
        neighbours = Neighbours(run, every.values())
        signatures = {cell.id: finding.signature for finding in found for cell in finding.cells}
        cells, nearest = [-1] * len(self._places), {}
        for cell in run.cells:
            place = self._places[cell.id]
            cells[place] = self._outcome(cell, run, signatures.get(cell.id))
            if cell.status in works.FAILS and (near := next(neighbours.of(cell), None)):
                nearest[place] = self._places[near.id]
        named, ranked = titles(found), sorted(every.values(), key=recommending.rank)
        return {
            "environment": run.environment.model_dump(mode="json"),
            "device": device_name(run.environment),
            "stack": stack_line(run),
            "versions": stacks.versions(run),
            "date": run.run.date,
            "unfinished": unfinished(run),
            "scope": self._scope(run),
            # What follows the id in the command that reruns a cell.
            "flags": {
                backend: "--device" + rerun_command(cell, run).partition(" --device")[2]
                for backend, cell in {cell.backend: cell for cell in run.cells}.items()
            },
            "cells": cells,
            "nearest": nearest,
            "roles": run.run.roles.model_dump(),
            "findings": [self._finding(each, named[each.signature], run) for each in found],
            "setups": [self._setup(each, run, every) for each in ranked],
        }

    def _scope(self, run: Results) -> dict[str, str]:
        ran = [cell for cell in run.cells if cell.status != "untested"]
        backends = dict.fromkeys(cell.backend for cell in ran)
        absent = {case.backend for case in self._cases} - {*backends}
        unused = run.environment.packages.keys() - stacks.versions(run).keys() - {"qfsdp-matrix"}
        absent |= {name for name in unused if not any(backend in name for backend in absent)}
        untested = len(run.cells) - len(ran)
        said = f"{plural(len(ran), 'cell')} ran" + f", of {', '.join(backends)}" * bool(ran)
        return {
            "ran": said + f"; {untested} could not be tested" * bool(untested) + ".",
            "not": f"Not run: {', '.join(sorted(absent))}." if absent else "",
        }

    def _outcome(self, cell: Cell, run: Results, signature: str | None) -> int:
        outcome = cell.model_dump(include=_SHOWN, exclude_defaults=True, mode="json")
        if said := caveats.of_cell(cell, run):
            outcome["caveats"] = self._texts.index(said)
        if signature:
            outcome |= {"finding": signature, "traceback": self._texts.index(cell.traceback)}
            if cell.status != "untested":
                outcome["symptom"] = self._texts.index(symptom(cell)[:2])
            if alone := without_fsdp(cell):
                outcome["alone"] = alone
            if note := note_for(cell):
                shown = ("cause", "advice", "upstream", "releases")
                outcome["note"] = self._texts.index({name: getattr(note, name) for name in shown})
        return self._outcomes.index(outcome)

    def _code(self, text: str | None) -> int | None:
        return self._texts.index(packing.pack({"": text}, self._lines)[""]) if text else None

    def _finding(self, finding: Finding, title: str, run: Results) -> dict[str, Any]:
        # A script holds for any run of the same models and inputs.
        inputs = run.run.suite, run.run.seed, run.environment.model
        alike = [r for r in self._runs if (r.run.suite, r.run.seed, r.environment.model) == inputs]
        scripts = ((c, r.scripts[c.id]) for r in alike for c in finding.cells if c.id in r.scripts)
        cell, script = next(scripts, (finding.example, None))
        return {
            "signature": finding.signature,
            "title": title,
            "cells": [self._places[each.id] for each in finding.cells],
            "example": self._places[cell.id],
            "script": self._code(script),
            "patterns": self._texts.index(matching.patterns(finding)),
            "fates": [
                [fate, there and self._places[there.id], self._stack(other, there or cell)]
                for other, fate, there in stacks.fates(finding, run, self._runs, self._by_id)
            ],
        }

    def _stack(self, run: Results, cell: Cell) -> int:
        return self._texts.index(stack_line(run, [cell]))

    def _setup(
        self, each: Assessment, run: Results, every: dict[Case, Assessment]
    ) -> dict[str, Any]:
        answers = {use: each.on_gpus(use) for use in each.answers}
        faults = {verdicts.why(cell): note_for(cell) for cell in each.faults}
        purposes = [use for use in works.PURPOSES if each.works_for(use)]
        written = {use: scripts.for_setup(each, use, every) for use in purposes}
        said = {
            "answers": {
                use: [a.status, verdicts.plainly(a), verdicts.why(a.cell) if a.cell else ""]
                for use, a in answers.items()
            },
            "faults": [[why, note and note.advice] for why, note in faults.items()],
            "harm": len(each.faults),
            "silent": caveats.silent(each),
            "elsewhere": caveats.also_wrong([each]),
            "caveats": caveats.of_cells(each.cells, run),
            "scripts": {use: self._code(text) for use, text in written.items() if text},
        }
        return {
            "case": self._cases[each.case],
            "said": self._texts.index(said),
            "cured": works.with_cure(each.case, each.roles).scenario,
            "share": each.share and round(each.share, 5),
            "saves": each.saves_memory,
            "error": each.metric("quantization_error"),
            "code": self._code(run.snippets.get(each.case.id)),
        }
