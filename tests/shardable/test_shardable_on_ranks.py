"""One test for each case that runs on real ranks. All of them share one launch."""

import plain_process
import pytest
import shardable_enable_cases
import shardable_fsdp_cases
import shardable_gpu_cases
import shardable_modelopt_cases
import shardable_packed_cases
import shardable_trainer_cases

import on_ranks

# modelopt comes last, so that the others' ranks are forked before it has patched torch.
MODULES = (
    shardable_fsdp_cases,
    shardable_gpu_cases,
    shardable_trainer_cases,
    shardable_enable_cases,
    shardable_packed_cases,
    shardable_modelopt_cases,
)
WORLDS = (3, 2)
CASES = [
    (module.__name__, world, name)
    for module in MODULES
    for world in WORLDS
    for name in module.rank_cases(world)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def check(folder):
    return on_ranks.run([module.__name__ for module in MODULES], WORLDS, folder)


@pytest.mark.parametrize(("module", "world", "name"), CASES)
def test_on_ranks(check, module, world, name):
    check(module, world, name)


def test_what_was_saved_loads_without_this_package(check, folder):
    assert plain_process.check(folder) == 2
