"""Nothing that names a person, a host or a folder is published."""

import pytest

from qfsdp_matrix.results import privacy


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-07.corp.example")
    monkeypatch.setattr(privacy, "getuser", lambda: "adalove")
    privacy._private_words.cache_clear()
    yield
    privacy._private_words.cache_clear()


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("lost gpu-07.corp.example", "lost <private>"),
        ("gpu-07:12:34 [0] NCCL WARN", "<private>:12:34 [0] NCCL WARN"),
        ("denied to adalove", "denied to <private>"),
        ("no file /data/team/w.pt", "no file .../w.pt"),
    ],
)
def test_private_text_is_removed(text, scrubbed):
    assert privacy.scrub(text) == scrubbed
