"""One test for each case that runs on real ranks. All of them share one launch."""

import pytest
import shardable_fsdp_cases
import shardable_gpu_cases
import shardable_modelopt_cases
import shardable_trainer_cases

import on_ranks

# modelopt comes last, so that the others' ranks are forked before it has patched torch.
MODULES = (
    shardable_fsdp_cases,
    shardable_gpu_cases,
    shardable_trainer_cases,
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
def check(tmp_path_factory):
    return on_ranks.run([m.__name__ for m in MODULES], WORLDS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("module", "world", "name"), CASES)
def test_on_ranks(check, module, world, name):
    check(module, world, name)
