"""`bisect` and its cache, with real pip on a folder of toy wheels."""

import itertools
import os
import signal
import socket
import subprocess
import time
import zipfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from product import PROGRAM, program
from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.releases import distributions, pip
from qfsdp_matrix.releases.cache import Cache
from qfsdp_matrix.releases.search import Change, alike, first_change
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
        assert change == Change(place - 1, range(0), place)
        assert len(tried) == 6


def test_the_range_is_as_narrow_as_the_testable_releases_allow():
    for place, broken in itertools.product(range(6), itertools.product([0, 1], repeat=5)):
        middle = ("?" if broken[i] else "ab"[i >= place] for i in range(5))
        outcomes = f"a{''.join(middle)}b"
        change, tried = search(outcomes)
        before, after = outcomes.rindex("a"), outcomes.index("b")
        assert change == Change(before, range(before + 1, after), after)
        assert len(tried) == len(set(tried))


def test_the_first_of_two_changes_is_found():
    assert search("aabbbbccc")[0].after == 2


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


def test_a_search_names_the_range_and_the_further_change(index, tmp_path):
    wheel(index, "torch", "0.1")
    wheel(index, "qfsdp_toy", "1.0", "REFUSAL = 'never'")
    wheel(index, "qfsdp_toy", "1.1", "REFUSAL = 'never'", needs=["torch<1"])
    wheel(index, "qfsdp_toy", "1.2", "raise OSError('no kernels')")
    wheel(index, "qfsdp_toy", "1.3rc1", "REFUSAL = ''")
    wheel(index, "qfsdp_toy", "1.3", "REFUSAL = 'not yet'")
    wheel(index, "qfsdp_toy", "1.10", "REFUSAL = 'no more'")
    (tmp_path / "qfsdp_toy.py").write_text("REFUSAL = 'a checkout in the working directory'")
    out = program("bisect", CELL, "qfsdp-toy", "1.0", "1.10", *OPTIONS, cwd=tmp_path).stdout
    assert "skipped: 1.1 cannot be installed" in out and "depends on torch<1" in out
    assert "skipped: 1.2 cannot be imported: OSError: no kernels" in out
    before, after, span, further, _, last = out.splitlines()[-6:]
    assert before.startswith("Before, in 1.0: unsupported") and before.endswith("never")
    assert after.startswith("After, in 1.3: unsupported") and after.endswith("not yet")
    assert "range 1.1 to 1.3" in span
    assert "further change by 1.10" in further and further.endswith("no more")
    assert last == "qfsdp-toy==1.3"


def test_an_interrupted_search_leaves_no_process(index, tmp_path, monkeypatch):
    for version in ("1.0", "1.1"):
        wheel(index, "qfsdp_toy", version, "REFUSAL = ''")
    monkeypatch.setenv("QFSDP_TOY_STALL", str(marker := tmp_path / "stalled"))
    with subprocess.Popen([*PROGRAM, "bisect", CELL, "qfsdp-toy", "1.0", "1.1", *OPTIONS]) as main:
        try:
            while not marker.exists():
                assert main.poll() is None
                time.sleep(0.05)
            family = psutil.Process(main.pid).children(recursive=True)
        finally:
            main.send_signal(signal.SIGINT)
    assert main.returncode == 130 and len(family) > 2
    alive = psutil.wait_procs(family, timeout=0.5)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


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
