"""`bisect` and its cache, with real pip on a folder of toy wheels."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import zipfile
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.version import Version

from product import made_up
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.releases import children, distributions, pip
from qfsdp_matrix.releases.cache import Cache
from qfsdp_matrix.releases.search import alike, first_change
from qfsdp_matrix.results import files
from qfsdp_matrix.results.cells import Outcome

CELL = "versioned/float/fsdp2/before/base/w2/forward"
ADAPTER = f"{Path(__file__).with_name('bisect_adapter.py')}:Versioned"
OPTIONS = ("--adapter", ADAPTER, "--device", "cpu")


def wheel(folder, name, version, source="", needs=()):
    info = f"{name}-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    content = {
        f"{name}/__init__.py": source,
        f"{info}/METADATA": "\n".join([*headers, *(f"Requires-Dist: {n}" for n in needs), ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in content.items():
            archive.writestr(path, text)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The only place where pip looks."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    stops = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handlers = {stop: signal.getsignal(stop) for stop in stops}
    yield folder
    for stop, handler in handlers.items():
        signal.signal(stop, handler)


def search(outcomes):
    """Releases are places in a string of outcomes, where `?` cannot be tested."""
    tried = []

    def unchanged(place):
        tried.append(place)
        return None if outcomes[place] == "?" else outcomes[place] == outcomes[0]

    return first_change(range(len(outcomes)), unchanged), tried


def test_the_search_halves_the_releases():
    for place in range(1, 65):
        change, tried = search("a" * place + "b" * (65 - place))
        assert change == range(place - 1, place + 1)
        assert len(tried) == 6


def test_the_range_is_as_narrow_as_the_testable_releases_allow():
    for place, broken in itertools.product(range(6), itertools.product([0, 1], repeat=5)):
        middle = ("?" if broken[i] else "ab"[i >= place] for i in range(5))
        outcomes = f"a{''.join(middle)}b"
        change, tried = search(outcomes)
        before, after = outcomes.rindex("a"), outcomes.index("b")
        assert change == range(before, after + 1)
        assert len(tried) == len(set(tried))


def test_the_first_of_two_changes_is_found():
    assert search("aabbbbccc")[0] == range(1, 3)


def test_a_change_is_another_status_or_cause():
    def error(message, frame="lib/a.py:f", status="error"):
        return Outcome(status=status, message=message, frame=frame)

    shapes = error("RuntimeError: shape [4, 8] is invalid")
    assert alike(shapes, error("RuntimeError: shape [32] is invalid", frame="lib/b.py:g"))
    assert not alike(shapes, error("AttributeError: no absmax"))
    assert not alike(shapes, error(shapes.message, status="unsupported"))
    lost = Outcome(status="wrong", cause="scales are lost", message="in one layer")
    assert alike(lost, lost.model_copy(update={"message": "in every layer"}))
    assert not alike(lost, lost.model_copy(update={"cause": "gradients differ"}))
    assert alike(Outcome(status="pass"), Outcome(status="pass", message="exactly"))


def test_what_pip_takes_for_a_revision(tmp_path):
    def taken(text):
        return distributions.revision("modelopt", text, str(tmp_path)).requirement

    (tmp_path / "head").mkdir()
    assert taken("v0.47.1") == "nvidia-modelopt==0.47.1"
    assert taken("file:///repo@main") == "nvidia-modelopt @ git+file:///repo@main"
    assert taken("head") == str(tmp_path.resolve() / "head")
    assert "requests" in distributions.named("NVIDIA_modelopt").undeclared
    with pytest.raises(UsageError, match="not a version, a git URL or a folder"):
        taken("base")


def test_the_cache_holds_what_the_environment_lacks_and_only_whole_installs(index, monkeypatch):
    wheel(index, "qfsdp_toy", "1.0", needs=["torch", "numpy", "qfsdp_absent", "rich<0.2"])
    for name in ("qfsdp_absent", "qfsdp_undeclared", "rich"):
        wheel(index, name, "0.1")
    toy = distributions.Distribution("qfsdp-toy", undeclared=["qfsdp_undeclared"])
    wanted = [distributions.release(toy, "1.0")]
    install, said = pip.install, []

    def interrupted(arguments, target, *rest):
        (target / "qfsdp_toy").mkdir(parents=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(pip, "install", interrupted)
    with pytest.raises(KeyboardInterrupt), Cache().packages(wanted):
        pass
    monkeypatch.setattr(pip, "install", install)
    with Cache().packages(wanted) as folder:
        names = {found.name for found in metadata.distributions(path=[str(folder)])}
    assert names == {"qfsdp_toy", "qfsdp_absent", "qfsdp_undeclared", "rich"}
    assert folder.is_relative_to(index.parent / "cache")

    index.rename(index.with_name("gone"))
    with Cache(say=said.append).packages(wanted) as again:
        assert (again, said) == (folder, [])


def test_another_torch_has_its_dependencies_beside_it(index):
    wheel(index, "torch", "0.1", needs=["numpy"])
    wheel(index, "numpy", "0.1")
    with Cache().packages([distributions.revision("torch", "0.1")]) as folder:
        assert {d.name for d in metadata.distributions(path=[str(folder)])} == {"torch", "numpy"}
    installed = metadata.version("torch").partition("+")[0]
    with Cache().packages([distributions.revision("torch", installed)]) as folder:
        assert folder is None


@pytest.mark.slow
def test_a_search_runs_the_cell_on_each_release(index, cli, tmp_path, monkeypatch):
    wheel(index, "torch", "0.1")
    wheel(index, "qfsdp_toy", "1.0", "REFUSAL = 'not yet'")
    wheel(index, "qfsdp_toy", "1.1", "REFUSAL = ''", needs=["torch<1"])
    wheel(index, "qfsdp_toy", "1.2", "REFUSAL = ''")
    (tmp_path / "qfsdp_toy.py").write_text("REFUSAL = 'a checkout in the working directory'")
    monkeypatch.chdir(tmp_path)
    out = cli("bisect", CELL, "qfsdp-toy", "1.0", "1.2", *OPTIONS)
    assert "skipped: 1.1 cannot be installed" in out and "depends on torch<1" in out
    before, after, span, last = out.splitlines()[-4:]
    assert before == "Before, in 1.0: unsupported: Unsupported: not yet"
    assert after == "After, in 1.2: pass"
    assert "range 1.1 to 1.2" in span
    assert last == "qfsdp-toy==1.2"


@pytest.fixture
def scripted(index, cli, monkeypatch):
    """Searches releases whose outcomes are given, since a real run takes several seconds."""

    def bisect(cells, *options, code=0, used=()):
        def run(arguments, version):
            bisect.arguments = arguments
            packages = {"qfsdp_toy": dict(used).get(version, version)}
            made_up(Path(arguments[-1], files.NAME), {CELL: cells[version]}, packages=packages)

        listing = pip.Listing(sorted(map(Version, cells)), "")
        monkeypatch.setattr(pip, "releases", lambda name: listing)
        monkeypatch.setattr(Cache, "packages", lambda _, one: nullcontext(str(one[0].version)))
        monkeypatch.setattr(children, "program", run)
        old, *_, new = cells
        return cli("bisect", CELL, "qfsdp-toy", old, new, *OPTIONS, *options, code=code)

    return bisect


def test_releases_without_a_verdict_make_a_range_and_a_third_outcome_is_named(scripted):
    lazily = 'File "qfsdp_toy/__init__.py", line 1, in <module>'
    cells = {
        "1.0": "pass",
        "1.1": {"status": "error", "stage": "import", "message": "OSError: no kernels"},
        "1.2": {"status": "error", "stage": "reference", "traceback": lazily},
        "1.3": "untested",
        "1.4": "harness_error",
        "1.5": "wrong",
        "1.6rc1": "wrong",
        "1.6": "wrong",
        "1.10": {"status": "error", "message": "KeyError: scale"},
    }
    out = scripted(cells, used={"1.5": "0.9"})
    assert "skipped: 1.1 cannot be imported: OSError: no kernels" in out
    assert "skipped: 1.5 was not used: the run found 0.9" in out
    assert "range 1.1 to 1.6, since 1.1, 1.2, 1.3, 1.4, 1.5 could not be tested" in out
    assert "further change by 1.10: error: KeyError: scale" in out
    assert out.endswith("\nqfsdp-toy==1.6\n")


def test_ends_that_agree_or_do_not_run_stop_the_search(scripted):
    out = scripted({"1.0": "pass", "1.1": "wrong", "1.2": "pass"}, "--seed", 0, code=1)
    assert "Both ends agree" in out and "1.1" not in out
    assert {"--seed=0", "--device=cpu", f"--adapter={ADAPTER}"} < set(scripted.arguments)
    assert "give another NEW" in scripted({"1.0": "pass", "1.1": "untested"}, code=2)


def test_an_interruption_ends_even_a_grandchild_in_another_group(tmp_path):
    (tmp_path / "parent.py").write_text(
        "import os, signal, subprocess, sys, time\n"
        "null = subprocess.DEVNULL\n"
        "sleeper = subprocess.Popen(['sleep', '60'], process_group=0, stdout=null, stderr=null)\n"
        "with open(sys.argv[1], 'w') as file: file.write(str(sleeper.pid))\n"
        "os.kill(os.getppid(), signal.SIGTERM)\n"
        "time.sleep(60)\n"
    )
    call = "c.interrupt_on_signals(); c.python('parent', sys.argv[1])"
    script = f"import sys; from qfsdp_matrix.releases import children as c; {call}"
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "pid"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        timeout=30,
    )
    assert b"KeyboardInterrupt" in done.stderr
    with suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
        psutil.wait_procs([sleeper], timeout=0.3)
        assert sleeper.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("versioned/float", "qfsdp-toy", "1.0", "1.1"), "is not a cell"),
        ((CELL.replace("forward", "onward"), "qfsdp-toy", "1.0", "1.1"), "unknown id"),
        ((CELL, "qfsdp-toy==1.0", "1.0", "1.1"), "not a package's name"),
        ((CELL, "qfsdp-toy", "main", "1.1"), "'main' is not a version"),
        ((CELL, "qfsdp-toy", "1.1", "1.0"), "OLD must be an earlier release"),
        ((CELL, "qfsdp-tyo", "1.0", "1.1"), "unknown package 'qfsdp-tyo'"),
        ((CELL, "qfsdp-toy", "1.0", "1.1"), "version of qfsdp-toy '1.1'; the nearest are: 1.0"),
    ],
)
def test_bad_usage_is_named(index, cli, arguments, message):
    wheel(index, "qfsdp_toy", "1.0")
    assert message in cli("bisect", *arguments, *OPTIONS, code=2)


def test_an_index_that_is_down_is_not_taken_for_an_unknown_package(index, cli, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{unheard.getsockname()[1]}/simple")
        monkeypatch.setenv("PIP_RETRIES", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        printed = cli("bisect", CELL, "qfsdp-toy", "1.0", "1.1", *OPTIONS, code=2)
    assert "pip cannot reach its index: http://127.0.0.1" in printed
