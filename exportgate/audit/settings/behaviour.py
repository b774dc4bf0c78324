"""Holds one folder's behaviour against another's, and words the differences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from exportgate.core.findings import Findings

# What some files do, by names that read well in a sentence. A name that is absent has the value None.
# A value of `...`, on either side, is not compared: the format cannot state it, or it has no effect.
Behaviour = Mapping[str, object]

# A processor's fp32 arithmetic, and constants written with fewer digits. One level of 255 is forty times this.
_TOLERANCE = 1e-4
_WIDTH = 100


@dataclass(frozen=True)
class Outputs:
    """Only the `results` are judged. Where they differ, the `settings` that also differ are named as the cause."""

    results: Behaviour
    settings: Behaviour


@dataclass(frozen=True)
class Either:
    """A source's value, with others that give the same answers."""

    value: object
    others: tuple[object, ...]


@dataclass(frozen=True, repr=False)
class Refusal:
    """An input that raised. Where the source refuses one, there is no answer to change."""

    reason: str

    def __repr__(self) -> str:
        return f"an error ({self.reason})"


def compare(ours: Behaviour, theirs: Behaviour) -> Findings:
    compared, problems = 0, []
    for name in {**theirs, **ours}:
        found, wanted = ours.get(name), theirs.get(name)
        if found is ... or wanted is ... or isinstance(wanted, Refusal):
            continue
        if isinstance(found, Outputs) and isinstance(wanted, Outputs):
            results = compare(found.results, wanted.results)
            compared += results.compared
            if results.problems:
                causes = [*compare(found.settings, wanted.settings).problems[:3]]
                count = f"{len(results.problems)} of {results.compared} results differ"
                problems.append(" ".join([*causes, f"In {name}, {count}: {results.problems[0]}"]))
        else:
            compared += 1
            problems += filter(None, [next(_differences(name, found, wanted), None)])
    return Findings(compared, problems)


def _differences(name: str, ours: object, theirs: object) -> Iterator[str]:
    ours = ours.value if isinstance(ours, Either) else ours
    if isinstance(theirs, Either):
        if ours not in theirs.others:
            yield from _differences(name, ours, theirs.value)
    elif isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        if ours.shape != theirs.shape:
            yield from _differences(f"the shape of {name}", ours.shape, theirs.shape)
        elif not np.allclose(ours, theirs, 0, _TOLERANCE, equal_nan=True):
            yield f"{name} is up to {np.abs(ours - theirs).max():.2g} from the source's."
    elif isinstance(ours, np.ndarray) or isinstance(theirs, np.ndarray):
        yield from _differences(name, *("an array" if isinstance(v, np.ndarray) else v for v in (ours, theirs)))
    elif ours != theirs:
        if isinstance(ours, dict) and isinstance(theirs, dict) and max(len(str(ours)), len(str(theirs))) > _WIDTH:
            for key in {**theirs, **ours}:
                yield from _differences(f"{name}[{key!r}]", ours.get(key), theirs.get(key))
        else:
            yield "{} is {}, and the source's is {}.".format(name, *_excerpts(repr(ours), repr(theirs)))


def _excerpts(*texts: str) -> list[str]:
    """Long values are cut to the place where they first differ."""
    same = next((i for i, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), min(map(len, texts)))
    start = max(0, same - 30) if max(map(len, texts)) > _WIDTH else 0
    return ["..." * bool(start) + text[start:][:_WIDTH] + "..." * (len(text) > start + _WIDTH) for text in texts]
