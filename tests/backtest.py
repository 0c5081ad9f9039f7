"""Gates real commits against their parents, and runs each adapter on its library's newest source.

Nothing is built or installed: a revision's files go in front of the installed release. It exits 1
if the gate is wrong about a commit of data/backtest.csv, or if an adapter does not fit.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TABLE = Path(__file__).with_name("data") / "backtest.csv"
SOURCES = {
    "torchao": "https://github.com/pytorch/ao",
    "bitsandbytes": "https://github.com/bitsandbytes-foundation/bitsandbytes",
    "modelopt": "https://github.com/NVIDIA/Model-Optimizer",
    "quanto": "https://github.com/huggingface/optimum-quanto",
    "hqq": "https://github.com/dropbox/hqq",
}
# The gate's exit status for the commit, and for undoing it.
EXPECTED = {"fix": (0, 1), "refactor": (0, 0), "regression": (1,), "fix with a fault": (1, 1)}
WAIVER = '[[waiver]]\nid = "{}"\nstatuses = ["untested"]\nreason = "newer than this commit"\n'
PROGRAM = (sys.executable, "-P", "-m", "qfsdp_matrix")


def git(*arguments, **options):
    done = subprocess.run(["git", *arguments], stdout=subprocess.PIPE, **options)
    if done.returncode:
        sys.exit(f"backtest: git {arguments[0]} failed; a source is a git URL or a whole clone")
    return done.stdout


def history(source, commits, folder):
    """A repository that holds these commits, and whose HEAD is the source's."""
    if Path(source).is_dir():
        return Path(source)
    git("init", "--quiet", "--bare", folder)
    git("fetch", "--quiet", "--force", "--depth=2", source, "HEAD:newest", *commits, cwd=folder)
    git("symbolic-ref", "HEAD", "refs/heads/newest", cwd=folder)
    return folder


def run(backend, repository, revision, out, more):
    """The `pr` profile on one revision. Returns the folder of its results."""
    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}", cwd=repository, text=True)
    results = out / f"{backend}-{commit[:10]}"
    with tempfile.TemporaryDirectory() as tree:
        archive = git("archive", commit.strip(), cwd=repository)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        selection = "--profile=pr", f"--backend={backend}", "--device=cpu", "--no-code", *more
        path = os.pathsep.join(filter(None, [tree, os.environ.get("PYTHONPATH")]))
        subprocess.run(
            [*PROGRAM, "run", *selection, "--out", results],
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.DEVNULL,
        )
    return results


def gate(backend, base, head, predates=()):
    """Its exit status. What it prints is kept beside the head's results.

    No adapter could fit the recipes that a commit `predates`, so those are waived.
    """
    waivers = head / "waivers.toml"
    waivers.write_text("".join(WAIVER.format(f"{backend}/{recipe}") for recipe in predates))
    with open(head / f"gated-on-{base.name}.txt", "w") as file:
        command = [*PROGRAM, "gate", base, head, "--backend", backend, "--waivers", waivers]
        return subprocess.run(command, stdout=file, stderr=file).returncode


def judge(row, parent, commit):
    """`right`, `unseen` or `WRONG`, and the gate's exits."""
    expected = EXPECTED[row["kind"]]
    pairs = [(parent, commit), (commit, parent)][: len(expected)]
    exits = tuple(gate(row["backend"], *pair, row["predates"].split()) for pair in pairs)
    if row["unseen_because"]:
        return "unseen" if exits == (0, 0) else "WRONG", exits
    return "right" if exits == expected else "WRONG", exits


def main():
    parser = argparse.ArgumentParser("nox -s backtest --", description=__doc__, allow_abbrev=False)
    for backend, url in SOURCES.items():
        parser.add_argument(f"--{backend}", metavar="URL_OR_CLONE", default=url)
    parser.add_argument("--only", action="append", help="a backend, a commit's start, or `newest`")
    parser.add_argument("--out", type=Path, default=Path("qfsdp-results/backtest"))
    parser.epilog = "Other arguments go to `qfsdp-matrix run`; --resume reuses the runs in --out."
    args, more = parser.parse_known_args()

    def chosen(*names):
        return not args.only or any(name.startswith(tuple(args.only)) for name in names)

    with TABLE.open(newline="") as file:
        table = [row for row in csv.DictReader(file) if chosen(row["backend"], row["commit"])]
    out, scores = args.out.resolve(), []
    for backend in SOURCES:
        rows = [row for row in table if row["backend"] == backend]
        if not (rows or chosen(backend, "newest")):
            continue
        commits = [row["commit"] for row in rows]
        repository = history(getattr(args, backend), commits, out / f"{backend}.git")
        for row, commit in zip(rows, commits, strict=True):
            runs = (run(backend, repository, each, out, more) for each in (f"{commit}^", commit))
            score, exits = judge(row, *runs)
            scores.append(score)
            print(f"{score}: {backend} {commit[:10]}, a {row['kind']}, exits {exits}", flush=True)
        if chosen(backend, "newest"):
            # Against itself, a run fails only if the adapter does not fit or nothing ran.
            newest = run(backend, repository, "HEAD", out, more)
            scores.append("WRONG" if gate(backend, newest, newest) else "fits")
            print(f"{scores[-1]}: the adapter, on {newest.name}", flush=True)
    if not scores:
        parser.error("--only names no backend and no commit of the table")
    print(", ".join(f"{scores.count(score)} {score}" for score in dict.fromkeys(scores)))
    return int("WRONG" in scores)


if __name__ == "__main__":
    sys.exit(main())
