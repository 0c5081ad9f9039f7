"""Says where a rank is, and whose fault an exception there is."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from qfsdp_matrix.suite import Announce, SubjectError

from .kit import fidelity, storage, tensors, weights
from .kit.setups import HarnessFault

_PROBES = {module.__file__ for module in (fidelity, storage, tensors, weights)}


def _raised_by_a_probe(error: BaseException) -> bool:
    """The kit's own code for reading a model failed, and called no library's to do so."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return innermost.f_code.co_filename in _PROBES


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
        except (SubjectError, HarnessFault):
            raise
        except BaseException as error:
            if _raised_by_a_probe(error):
                raise
            raise SubjectError from error
        self.enter(*outer)
