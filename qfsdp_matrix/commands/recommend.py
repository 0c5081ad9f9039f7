"""The `recommend` command: the set-ups that work for a purpose, with their code."""

import argparse
import json
import re
import sys
from collections.abc import Collection
from dataclasses import replace
from importlib import metadata

from qfsdp_matrix.analysis import questions, recommending, words
from qfsdp_matrix.analysis.recommending import Wish
from qfsdp_matrix.analysis.table import PLAIN, WAYS, Table
from qfsdp_matrix.analysis.works import Assessment
from qfsdp_matrix.commands import recorded_runs
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.planning.plugins import ADAPTER_GROUP
from qfsdp_matrix.report.answers import recommendations
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Results


def main(args: argparse.Namespace) -> int:
    runs = recorded_runs.load(args.results)
    wish, tables = _wish(args, runs), [Table(run) for run in runs]
    if not wish.scenario:  # a published checkpoint has no row in plain torch
        wishes = (replace(wish, scenario=way) for way in (None, *WAYS))
        wish = next((each for each in wishes if _covering(each, tables)), wish)
    covering = _covering(wish, tables)
    # Another run's yes does not overrule this one's no.
    told = (table for table, each in covering if each.answers[wish.purpose].status != "untested")
    table = next(told, covering[0][0] if covering else tables[0])
    found = recommending.working(wish, table.assessments.values())
    entries = [recommendations.entry(each, wish.purpose, table, tables) for each in found]
    if args.format == "json":
        print(json.dumps(entries, indent=2))
    elif entries:
        only = None if args.all else "code" if args.plain_torch else "script"
        print(recommendations.described(found, entries, table, only))
    if entries:
        versions = {name: v for each in entries for name, v in each["versions"].items()}
        aside = recorded_runs.against_installed(versions)
    else:
        aside = recommendations.nothing(wish, table)
    if aside:
        print(aside, file=sys.stderr if args.format == "json" else sys.stdout)
    return int(not entries)


def _covering(wish: Wish, tables: list[Table]) -> list[tuple[Table, Assessment]]:
    return [(t, each) for t in tables for each in t.assessments.values() if wish.covers(each)]


def _wish(args: argparse.Namespace, runs: list[Results]) -> Wish:
    spellings, roles = words.spellings(runs), runs[0].run.roles
    # A backend that these runs lack may be a true one, of which they establish nothing.
    installed = metadata.entry_points(group=ADAPTER_GROUP).names

    def named(label: str, kind: str, typed: str, also: Collection[str] = ()) -> str:
        kinds = ("way", "option") if kind == "scenario" else (kind,)
        own = {s: (*w.values, w.say)[0] for s, w in spellings.items() if w.kind in kinds}
        own = {s: roles.scenario if name == PLAIN else name for s, name in own.items()}
        own |= {words.plain(name): name for name in also}
        start = words.plain(typed)
        begun = {name for spelling, name in own.items() if start and spelling.startswith(start)}
        if start not in own and len(begun) != 1:
            raise unknown(label, typed, sorted(own.values()))
        return own.get(start) or begun.pop()

    typed = args.scenario and args.scenario.split("+")
    scenarios = {n for r in runs for c in r.cells if c.scenario for n in c.scenario.split("+")}
    scenarios |= {roles.scenario, roles.cure}
    return Wish(
        args.purpose,
        args.backend and named("backend", "library", args.backend, installed),
        args.fsdp and named("FSDP version", "fsdp", args.fsdp),
        typed and ids.combined(named("scenario", "scenario", name, scenarios) for name in typed),
        _like(args.like, runs) if args.like else (),
    )


def _like(typed: str, runs: list[Results]) -> list[str]:
    ran = words.most_used_first(cell.recipe_id for run in runs for cell in run.cells)
    if exact := [name for name in ran if words.setting(name) == typed]:
        return exact
    question = questions.understand(typed, words.spellings(runs))
    formats, recipes = question.of_kind("format"), question.recipes(ran)
    known = all(any(re.search(word.recipes, name) for name in recipes) for word in formats)
    if question.of_kind("untested") or not (formats and known):
        raise UsageError(f"--like {typed}: that is no format that we test")
    return recipes
