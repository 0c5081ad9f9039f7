"""One test for each job. All of them share one launch."""

import audit_cases
import audit_trainer_cases
import pytest

import on_ranks

MODULES, WORLDS = (audit_cases, audit_trainer_cases), (2, 4)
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
def test_the_audit_judges_the_job_and_does_not_change_it(check, module, world, name):
    check(module, world, name)
