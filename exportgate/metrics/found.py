"""What a model finds in an input: a label, where it lies, and how sure the model is."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Found:
    label: str
    # Left, top, right and bottom. A stretch of text is a box of height 1.
    box: Sequence[float]
    score: float
    # What the text says there.
    words: str = ""


def dumped(found: Sequence[Found]) -> str:
    return json.dumps(list(map(astuple, found)), ensure_ascii=False)


def loaded(text: str) -> list[Found]:
    return [Found(*row) for row in json.loads(text)]


def overlap(one: Sequence[float], other: Sequence[float]) -> float:
    """The area that two boxes share, over the area that they cover."""
    width, height = (max(0, min(one[n + 2], other[n + 2]) - max(one[n], other[n])) for n in (0, 1))
    covered = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)) - width * height
    return width * height / covered if covered > 0 else float(list(one) == list(other))


def matched(ours: Sequence[Found], theirs: Sequence[Found], least: float) -> list[tuple[Found, Found, float]]:
    """Pairs of one label that overlap by at `least` so much, with their overlap. The closest are paired first."""
    sizes = [
        (-overlap(one.box, other.box), row, column)
        for row, one in enumerate(ours)
        for column, other in enumerate(theirs)
        if one.label == other.label
    ]
    pairs, rows, columns = [], set[int](), set[int]()
    for size, row, column in sorted(each for each in sizes if -each[0] >= least):
        if row not in rows and column not in columns:
            pairs.append((ours[row], theirs[column], -size))
            rows, columns = rows | {row}, columns | {column}
    return pairs


def moved(old: Sequence[Found], new: Sequence[Found]) -> float:
    """From 0 to 1: the share of the scores that is not in the same place under the same label."""
    total = max(sum(each.score for each in side) for side in (old, new))
    kept = sum(min(one.score, other.score) * size for one, other, size in matched(old, new, 1e-9))
    return max(0.0, 1 - kept / total) if total else 0.0
