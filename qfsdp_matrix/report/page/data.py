"""The data that is embedded in the page: cells, findings, and the rows of the table."""

import json
from collections.abc import Sequence
from typing import Any

from qfsdp_matrix.analysis import caveats, matching, questions, stacks, words, works
from qfsdp_matrix.analysis.advice import Adviser
from qfsdp_matrix.analysis.findings import Finding, findings, rerun_command, titles
from qfsdp_matrix.analysis.notes import KNOWN_ERRORS, note_for
from qfsdp_matrix.analysis.table import COLUMNS, MARKS, Mark, Marks, Row, Table
from qfsdp_matrix.analysis.tracebacks import squashed
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.report import naming
from qfsdp_matrix.report.answers import rows, scripts
from qfsdp_matrix.report.page import memory
from qfsdp_matrix.report.text import device_name, plural, stack_line, unfinished, without_fsdp
from qfsdp_matrix.results import ids, packing
from qfsdp_matrix.results.cells import WORST_FIRST, Cell, Results
from qfsdp_matrix.results.signatures import symptom

_SHOWN = {"status", "stage", "rank", "message", "cause", "frame", "tolerance", "metrics", "blame"}


class _Distinct:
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
        self._outcomes, self._texts = _Distinct(), _Distinct()
        self._lines: dict[str, int] = {}

    def whole(self) -> dict[str, Any]:
        names, neighbours = naming.names(self._runs), stacks.neighbours(self._runs)
        tables = [Table(run) for run in self._runs]
        runs = [
            self._run(table) | {"key": key, "label": label, "neighbour": neighbour}
            for table, (key, label), neighbour in zip(tables, names, neighbours, strict=True)
        ]
        spellings, known = words.spellings(self._runs), _Distinct()
        setups = [tables[0].setup_of(case) for case in self._cases]
        scenarios = {case.scenario for case in self._cases if case.scenario}
        scenarios.update(*({setup.way, *setup.options} for setup in setups))
        scenarios.update(*(word.values for word in spellings.values() if word.kind == "way"))
        return {
            "cells": [[self._cases[case], check] for case, check in self._parsed],
            "cases": [
                [*vars(case).values(), setup.way, sorted(setup.options)]
                for case, setup in zip(self._cases, setups, strict=True)
            ],
            "statuses": WORST_FIRST,
            "columns": list(COLUMNS),
            "marks": list(MARKS.items()),
            "verdicts": questions.VERDICTS,
            "ways": questions.SHOWN_WAYS,
            "commands": {"fix": rows.FIX, "audit": rows.AUDIT},
            "examples": rows.EXAMPLES,
            "spellings": {text: known.index(vars(word)) for text, word in spellings.items()},
            "words": known.values,
            "longestQuestion": questions.LONGEST,
            "longestSpelling": questions.LONGEST_SPELLING,
            "scenarios": {name: words.for_scenario(name) for name in sorted(scenarios)},
            "errors": [vars(each) | {"pattern": squashed(each.pasted)} for each in KNOWN_ERRORS],
            "outcomes": self._outcomes.values,
            "texts": self._texts.values,
            "lines": list(self._lines),
            "runs": runs,
        }

    def _run(self, table: Table) -> dict[str, Any]:
        run, adviser = table.results, Adviser(table)
        found = findings(run)
        signatures = {cell.id: finding.signature for finding in found for cell in finding.cells}
        cells, nearest = [-1] * len(self._places), {}
        for cell in run.cells:
            place = self._places[cell.id]
            cells[place] = self._outcome(cell, run, signatures.get(cell.id))
            if cell.status in works.FAILS and (passed := adviser.passing(cell)):
                nearest[place] = self._places[passed[0].id]
        named = titles(found)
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
            "formats": [
                self._format(recipe, table, adviser)
                for recipe in words.most_used_first(recipe for recipe, _ in table.setups)
            ],
            "code": {
                each.case.id: self._code_for(each, table)
                for each in table.assessments.values()
                if any(map(each.works_for, works.PURPOSES))
            },
            "memory": memory.bars(table),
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
            outcome["why"] = self._texts.index(Mark(cell=cell).why)
            if cell.status != "untested":
                outcome["symptom"] = self._texts.index(symptom(cell)[:2])
            if alone := without_fsdp(cell):
                outcome["alone"] = alone
            if note := note_for(cell):
                shown = ("cause", "advice", "upstream")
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

    def _format(self, recipe: str, table: Table, adviser: Adviser) -> dict[str, Any]:
        setups = (s for fsdp in ids.GENERATIONS for s in table.setups.get((recipe, fsdp), ()))
        return {
            "recipe": recipe,
            "setting": words.setting(recipe),
            "weights": "trainable" if table.results.run.recipes[recipe].trainable else "frozen",
            "rows": [self._row(table.row(setup), table, adviser) for setup in setups],
        }

    def _row(self, row: Row, table: Table, adviser: Adviser) -> dict[str, Any]:
        advice = [[each.text, each.evidence.case.id] for each in adviser.of(row)]
        said = {"advice": advice, "worse": table.worse_with(row), "limits": table.limits(row)}
        return {
            "fsdp": row.setup.fsdp,
            "way": row.setup.way,
            "options": sorted(row.setup.options),
            "marks": self._marks(row.marks),
            "fixed": self._marks(row.fixed),
            **{name: self._texts.index(value) for name, value in said.items()},
        }

    def _marks(self, marks: Marks) -> list[list[int | str | None] | None]:
        """For each column: its mark's rank, its cell, and the simpler set-up that it is from."""

        def packed(mark: Mark) -> list[int | str | None]:
            place = self._places[mark.cell.id] if mark.cell else None
            return [mark.rank, place, mark.seen_in.how] if mark.seen_in else [mark.rank, place]

        return [packed(marks[column]) if column in marks else None for column in COLUMNS]

    def _code_for(self, each: Assessment, table: Table) -> dict[str, int | None]:
        written = {use: scripts.for_setup(each, use, table.assessments) for use in works.PURPOSES}
        code = {"lines": table.results.snippets.get(each.case.id), **written}
        return {name: self._code(text) for name, text in code.items() if text}
