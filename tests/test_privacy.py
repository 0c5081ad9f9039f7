"""Nothing that names a person, a host or a folder is published."""

import pytest

from qfsdp_matrix.results import privacy


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-07.corp.example")
    monkeypatch.setattr(privacy, "getuser", lambda: "adalove")


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("lost gpu-07.corp.example", "lost <private>"),
        ("gpu-07:12:34 [0] NCCL WARN", "<private>:12:34 [0] NCCL WARN"),
        ("denied to adalove", "denied to <private>"),
        ("no file /data/team/w.pt", "no file .../w.pt"),
        ("c++ -I/data/team/include -L/opt/x/lib a.cc", "c++ -I.../include -L.../lib a.cc"),
        ("at file:///data/team/store", "at .../store"),
        ("PATH=/data/team/bin:/data/other/bin", "PATH=.../bin"),
        ("no file /data/Secret Project/run 1/w.pt", "no file .../w.pt"),
        ("no folder '/data/Secret Project'", "no folder '.../'"),
        ("GET https://ada:hunter2@hub.acme.io/x?token=abc failed", "GET https://<private> failed"),
        ("https://tok@github.com/pytorch/ao?key=abc", "https://github.com/pytorch/ao"),
        ("closed by peer [10.2.3.4]:41234", "closed by peer [<private>]:41234"),
        ("addr=192.168.0.7, to 172.16.0.1.", "addr=<private>, to <private>."),
        ("via fe80::1ff:fe23:4567%eth0", "via <private>"),
        ("lost node-9.acme.internal", "lost <private>"),
        ("connect to node9:29500", "connect to <private>:29500"),
        ("connect to (node9, 29500)", "connect to (<private>, 29500)"),
    ],
)
def test_private_text_is_removed(text, scrubbed):
    assert privacy.scrub(text) == scrubbed


@pytest.mark.parametrize(
    "text",
    [
        "c10::Half and aten::add at pair.cc:1456 on cuda:0",
        "torch 2.13.0, nvidia-cublas==12.8.4.1, shape [256, 16384] and/or x[::2]",
        "see https://pytorch.org/docs/stable/fsdp.html#module",
        "torch/distributed/fsdp.py:_init and self.weight.local",
    ],
)
def test_the_rest_stays(text):
    assert privacy.scrub(text) == text


def test_another_nodes_name_is_removed():
    assert privacy.without(["gpu-08.acme.io"], "gpu-08 left") == "<private> left"
