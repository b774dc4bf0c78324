"""Describes what a folder's files do, compares that with the source's, and words the differences."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import summarise
from exportgate.core.findings import Findings

# What some files do, as values under names that read well in a sentence. A name that is absent has the value None.
Behaviour = Mapping[str, object]
# A value that is skipped if either side has it: the format cannot state it, or it has no effect. It is Ellipsis, since
# that is still the same object after it is pickled and sent from a worker.
NOT_COMPARED = ...

# This allows for a processor's fp32 arithmetic, and for constants written with fewer digits. One level of an 8-bit
# image is forty times as much.
_ARRAY_TOLERANCE = 1e-4
# A message quotes this many characters of a value, starting a little before the first that differs.
_EXCERPT_LENGTH = 100
_EXCERPT_LEAD = 30
_MOST_CAUSES_NAMED = 3
_CRASH_SUMMARY_LENGTH = 80


@dataclass(frozen=True)
class SampleResults:
    """What one component, such as a tokenizer, makes of sample inputs.

    Only the `results` are judged. Where they differ, the `settings` that also differ are named as the cause.
    """

    results: Behaviour
    settings: Behaviour


@dataclass(frozen=True)
class AnyOf:
    """A value with alternatives.

    On the source's side, the artifact may have the value or any alternative. On the artifact's, only the value counts.
    """

    value: object
    alternatives: tuple[object, ...]


@dataclass(frozen=True, repr=False)
class Crash:
    """The result of an input that raised. Where the source crashes there is no answer to change, so it is skipped."""

    reason: str

    @classmethod
    def of(cls, error: Exception) -> "Crash":
        """Return the result that stands for this error."""
        return cls(summarise(error, _CRASH_SUMMARY_LENGTH))

    def __repr__(self) -> str:
        return f"an error ({self.reason})"


def compare(artifact: Behaviour, source: Behaviour) -> Findings:
    """Return how many values were compared, with a sentence for each of the artifact's that differs."""
    compared = 0
    problems: list[str] = []
    for name in {**source, **artifact}:
        found = artifact.get(name)
        wanted = source.get(name)
        if found is NOT_COMPARED or wanted is NOT_COMPARED or isinstance(wanted, Crash):
            continue
        if isinstance(found, SampleResults) and isinstance(wanted, SampleResults):
            findings = _compare_sample_results(name, found, wanted)
            compared += findings.compared
            problems += findings.problems
            continue
        compared += 1
        difference = _describe_difference(name, found, wanted)
        if difference:
            problems.append(difference)
    return Findings(compared, problems)


def _compare_sample_results(name: str, found: SampleResults, wanted: SampleResults) -> Findings:
    """Return at most one problem, which names the settings that differ and then the first result that does."""
    results = compare(found.results, wanted.results)
    if not results.problems:
        return results
    causes = compare(found.settings, wanted.settings).problems[:_MOST_CAUSES_NAMED]
    count = f"{len(results.problems)} of {results.compared} results differ"
    example = f"In {name}, {count}: {results.problems[0]}"
    return Findings(results.compared, [" ".join([*causes, example])])


def _describe_difference(name: str, found: object, wanted: object) -> str | None:
    """Return a sentence on how two values differ, or None if they are the same."""
    if isinstance(found, AnyOf):
        found = found.value
    if isinstance(wanted, AnyOf):
        if found in wanted.alternatives:
            return None
        return _describe_difference(name, found, wanted.value)
    if isinstance(found, np.ndarray) and isinstance(wanted, np.ndarray):
        return _describe_array_difference(name, found, wanted)
    if isinstance(found, np.ndarray):
        found = "an array"
    if isinstance(wanted, np.ndarray):
        wanted = "an array"
    if found == wanted:
        return None
    are_dicts = isinstance(found, dict) and isinstance(wanted, dict)
    if are_dicts and max(len(str(found)), len(str(wanted))) > _EXCERPT_LENGTH:
        return _describe_first_different_key(name, found, wanted)
    found_text, wanted_text = _excerpts(repr(found), repr(wanted))
    return f"{name} is {found_text}, and the source's is {wanted_text}."


def _describe_array_difference(name: str, found: Array, wanted: Array) -> str | None:
    if found.shape != wanted.shape:
        return _describe_difference(f"the shape of {name}", found.shape, wanted.shape)
    if np.allclose(found, wanted, rtol=0, atol=_ARRAY_TOLERANCE, equal_nan=True):
        return None
    return f"{name} is up to {np.abs(found - wanted).max():.2g} from the source's."


def _describe_first_different_key(name: str, found: Any, wanted: Any) -> str | None:
    for key in {**wanted, **found}:
        difference = _describe_difference(f"{name}[{key!r}]", found.get(key), wanted.get(key))
        if difference:
            return difference
    return None


def _excerpts(first: str, second: str) -> tuple[str, str]:
    """Return both texts, cut to the place where they first differ if either is long."""
    start = 0
    if max(len(first), len(second)) > _EXCERPT_LENGTH:
        start = max(0, _common_prefix_length(first, second) - _EXCERPT_LEAD)
    return _excerpt(first, start), _excerpt(second, start)


def _common_prefix_length(first: str, second: str) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _excerpt(text: str, start: int) -> str:
    end = start + _EXCERPT_LENGTH
    before = "..." if start else ""
    after = "..." if len(text) > end else ""
    return before + text[start:end] + after
