"""One test for each job of audit_cases. All of them share one launch."""

import audit_cases
import pytest

import on_ranks

WORLDS = (2, 4)
CASES = [(world, name) for world in WORLDS for name in audit_cases.rank_cases(world)]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return on_ranks.run([audit_cases.__name__], WORLDS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("world", "name"), CASES)
def test_the_audit_judges_the_job_and_does_not_change_it(check, world, name):
    check(audit_cases.__name__, world, name)
