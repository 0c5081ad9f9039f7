"""Whole jobs on ranks, and then what they saved in a plain process."""

import plain_process
import pytest
import shardable_story_cases

import on_ranks

MODULE = shardable_story_cases.__name__


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stories")


@pytest.fixture(scope="module")
def check(folder):
    return on_ranks.run([MODULE], [2], folder)


@pytest.mark.parametrize("name", shardable_story_cases.rank_cases(2))
def test_on_ranks(check, name):
    check(MODULE, 2, name)


def test_what_was_saved_loads_without_this_package(check, folder):
    assert plain_process.check(folder) >= 7
