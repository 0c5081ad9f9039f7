"""The `recommend` command: the set-ups that work for a purpose, with their code."""

import argparse
import json
import sys
from collections.abc import Collection
from importlib import metadata

from qfsdp_matrix.analysis import questions, recommending, words, works
from qfsdp_matrix.analysis.recommending import Wish
from qfsdp_matrix.commands import recorded_runs
from qfsdp_matrix.errors import UsageError, unknown
from qfsdp_matrix.planning.plugins import ADAPTER_GROUP
from qfsdp_matrix.report import recommendations
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Results


def main(args: argparse.Namespace) -> int:
    runs = [(run, works.assess(run)) for run in recorded_runs.load(args.results)]
    wish = _wish(args, [run for run, _ in runs])
    # Another run's yes does not overrule this one's no.
    told = (
        (run, every)
        for run, every in runs
        for each in every.values()
        if wish.covers(each) and each.answers[wish.purpose].status != "untested"
    )
    run, every = next(told, runs[0])
    found = recommending.working(wish, every.values())
    entries = [recommendations.entry(each, wish.purpose, run, runs) for each in found]
    if args.format == "json":
        print(json.dumps(entries, indent=2))
    elif entries and args.all:
        print(recommendations.as_list(entries, wish, run))
    elif entries:
        print(recommendations.best(found, wish, (run, every), args.plain_torch))
    if entries:
        versions = {name: v for each in entries for name, v in each["versions"].items()}
        aside = recorded_runs.against_installed(versions)
    else:
        aside = recommendations.nothing(wish, runs, args.plain_torch)
    if aside:
        print(aside, file=sys.stderr if args.format == "json" else sys.stdout)
    return int(not entries)


def _wish(args: argparse.Namespace, runs: list[Results]) -> Wish:
    spellings = words.spellings(runs)
    # A backend that these runs lack may be a true one, of which they establish nothing.
    installed = metadata.entry_points(group=ADAPTER_GROUP).names

    def named(label: str, kind: str, typed: str, also: Collection[str] = ()) -> str:
        own = {s: w.value or w.say for s, w in spellings.items() if w.kind == kind}
        own |= {words.plain(name): name for name in also}
        start = words.plain(typed)
        begun = {name for spelling, name in own.items() if start and spelling.startswith(start)}
        if start not in own and len(begun) != 1:
            raise unknown(label, typed, sorted(own.values()))
        return own.get(start) or begun.pop()

    typed = args.scenario and args.scenario.split("+")
    return Wish(
        args.purpose,
        args.backend and named("backend", "library", args.backend, installed),
        args.fsdp and named("FSDP generation", "fsdp", args.fsdp),
        typed and ids.combined(named("scenario", "scenario", name) for name in typed),
        _like(args.like, runs) if args.like else (),
    )


def _like(typed: str, runs: list[Results]) -> list[str]:
    if exact := [name for name in words.recipes_of(runs) if words.setting(name) == typed]:
        return exact
    question = questions.understand(typed, runs)
    if question.untested or not (question.of_kind("format") and question.recipes):
        raise UsageError(f"--like {typed}: that is no format that we test")
    return question.recipes
