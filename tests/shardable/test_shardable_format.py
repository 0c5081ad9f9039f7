"""Checkpoints of format version 1 must load for ever. data/version_1.pt is never made again.

For each kind, it holds a prepared layer's `state_dict()`, and the same layer's before preparing.
"""

import struct
from pathlib import Path

import pytest
import torch
from shardable_models import assert_same, layer

from qfsdp_matrix import shardable

STORED = torch.load(Path(__file__).parent / "data/version_1.pt")


@pytest.mark.parametrize("kind", STORED)
def test_a_stored_checkpoint_loads(kind):
    stored = STORED[kind]
    module = shardable.prepare_(layer(kind, width=16), for_fsdp1=stored["for_fsdp1"])
    module.load_state_dict(stored["prepared"])
    assert_same(shardable.full_state_dict(module), stored["library"])


def test_the_bytes_are_as_documented():
    stored = STORED["Buffers"]
    key, packed = list(stored["prepared"].items())[-1]
    data = bytes(packed.tolist())
    assert data[:16] == b"qfsdp shardable\x01"
    assert key == f"shardable.v1_{data[16:24].hex()}"
    assert struct.unpack("<HHIQ", data[48:64]) == (0x7F81, 0x7C01, 0x7F800001, 0x7FF0000000000001)
    assert data[64:] == b"".join(stored["library"][n].numpy().tobytes() for n in ("codes", "scale"))


@pytest.mark.parametrize("device", ["cpu:1", "cuda", "cuda:7", 3])
def test_the_device_is_no_part_of_the_key(device):
    here, there = layer("hqq/int4"), layer("hqq/int4")
    there.device = device
    keys = [list(shardable.prepare_(each).state_dict()) for each in (here, there)]
    assert keys[0] == keys[1]
