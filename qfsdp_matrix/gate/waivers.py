"""Waivers: TOML in which people excuse a change that the gate would fail on."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from packaging.specifiers import SpecifierSet
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    model_validator,
)

from qfsdp_matrix.errors import UsageError
from qfsdp_matrix.results import ids
from qfsdp_matrix.results.cells import Environment

MAX_BYTES = 2**20


def _listed(value: Any) -> Any:
    """One word stands for a list of one, and case does not matter."""
    words = [value] if isinstance(value, str) else value
    if not isinstance(words, list):
        return words
    return [word.strip().lower() if isinstance(word, str) else word for word in words]


def _specifier(text: str) -> str:
    return str(SpecifierSet(f"=={text}" if text[:1].isdigit() else text))


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Words = Annotated[list[str], BeforeValidator(_listed)]
# Not harness_error, which is never excused.
_Waivable = Literal["pass", "wrong", "error", "crash", "hang", "unsupported", "untested", "missing"]
_Figure = Literal["quantization_error", "bytes_per_rank", "bytes_gathered", "quantized_fraction"]


class Condition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    device: Literal["cpu", "cuda"] | None = None
    cpu_has: _Words = []
    cpu_lacks: _Words = []
    packages: dict[str, Annotated[_Text, AfterValidator(_specifier)]] = {}

    def holds(self, environment: Environment) -> bool:
        features, installed = set(environment.cpu_features), environment.packages
        return (
            self.device in (None, environment.device)
            and features.issuperset(self.cpu_has)
            and features.isdisjoint(self.cpu_lacks)
            and all(
                name in installed
                and SpecifierSet(wanted).contains(installed[name].split()[0], prereleases=True)
                for name, wanted in self.packages.items()
            )
        )


class Waiver(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: _Text
    statuses: Annotated[list[_Waivable], BeforeValidator(_listed)] = []
    figures: Annotated[list[_Figure], BeforeValidator(_listed)] = []
    reason: _Text
    when: Condition = Condition()

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.statuses or self.figures):
            raise ValueError("give `statuses` or `figures`, to say what it excuses")
        return self

    def excuses(self, cell_id: str, status_or_figure: str, environment: Environment) -> bool:
        return (
            status_or_figure in (*self.statuses, *self.figures)
            and ids.matches(self.id, cell_id)
            and self.when.holds(environment)
        )


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    waiver: list[Waiver] = []


def load(path: Path) -> list[Waiver]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for waivers")
        text = path.read_text(encoding="utf-8-sig")
        return _File.model_validate(tomllib.loads(text)).waiver
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8, as TOML requires") from None
    except tomllib.TOMLDecodeError as error:
        hint = '; use straight quotes (")' if re.search("[\u2018\u2019\u201c\u201d]", text) else ""
        raise UsageError(f"{path} is not valid TOML: {error}{hint}") from None
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError(f"{path}{_describe(first, text)}") from None


def _describe(problem: Any, text: str) -> str:
    place = problem["loc"]
    key = [part for part in place if isinstance(part, str)][-1]
    number = place[1] if place[1:] and isinstance(place[1], int) else None
    headers = [m.start() for m in re.finditer(r"^[ \t]*\[\[\s*waiver\s*\]\]", text, re.MULTILINE)]
    start = headers[number] if number is not None and number < len(headers) else 0
    written = re.compile(rf"^[^#\n]*?\b{re.escape(key)}\b\"?\s*[=\]]", re.MULTILINE)
    found = None if problem["type"] == "missing" or len(place) == 2 else written.search(text, start)
    where = f", line {text.count(chr(10), 0, found.start() if found else start) + 1}"
    if number is not None:
        where += f" (waiver {number + 1})"
    if problem["type"] == "extra_forbidden":
        model = _File if len(place) == 1 else Waiver if len(place) == 3 else Condition
        nearest = difflib.get_close_matches(key, list(model.model_fields), n=4, cutoff=0)
        return f"{where}: unknown key {key!r}; the keys are {', '.join(nearest)}"
    if place == ("waiver",):
        return f"{where}: start each waiver with [[waiver]], in double brackets"
    if len(place) == 2 and problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{where}: the key {key!r} is missing"
    return f"{where}: {key} = {problem['input']!r}: {problem['msg']}"
