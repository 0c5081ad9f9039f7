"""Says where a rank is, and whose fault an exception there is."""

from collections.abc import Iterator
from contextlib import contextmanager

from qfsdp_matrix.suite import Announce, SubjectError


class Stages:
    def __init__(self, announce: Announce) -> None:
        self._announce = announce
        self._current = ("", False)

    def enter(self, name: str, shared: bool = False) -> None:
        self._current = name, shared
        self._announce(name, shared)

    @contextmanager
    def under_test(self, stage: str | None = None, shared: bool = False) -> Iterator[None]:
        """An exception inside is the subject's. One outside any such block is the harness's."""
        outer = self._current
        if stage:
            self.enter(stage, shared)
        try:
            yield
        except SubjectError:
            raise
        except BaseException as error:
            raise SubjectError from error
        self.enter(*outer)
