"""The entities, spans and boxes that a model finds in an input, and how two sets of them are paired."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass

# The least overlap that is more than none.
_ANY_OVERLAP = 1e-9


@dataclass(frozen=True)
class Found:
    """One entity, answer span or detected object: its label, where it lies, and how sure the model is."""

    label: str
    # Left, top, right and bottom. A stretch of text is a box of height 1.
    box: Sequence[float]
    score: float
    # What the text says there.
    words: str = ""


def dumped(found: Sequence[Found]) -> str:
    """Return what was found as a line of JSON."""
    return json.dumps([astuple(each) for each in found], ensure_ascii=False)


def loaded(text: str) -> list[Found]:
    """Return what `dumped` wrote."""
    return [Found(*row) for row in json.loads(text)]


def overlap(one: Sequence[float], other: Sequence[float]) -> float:
    """Return the intersection over union of two boxes. Boxes with no area overlap only if they are equal."""
    width = max(0, min(one[2], other[2]) - max(one[0], other[0]))
    height = max(0, min(one[3], other[3]) - max(one[1], other[1]))
    intersection = width * height
    union = _area(one) + _area(other) - intersection
    if union > 0:
        return intersection / union
    return 1.0 if list(one) == list(other) else 0.0


def _area(box: Sequence[float]) -> float:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


def matched(ours: Sequence[Found], theirs: Sequence[Found], least: float) -> list[tuple[Found, Found, float]]:
    """Return the pairs of one label whose overlap is `least` or more, each with that overlap.

    Those that overlap most are paired first, and nothing is paired twice.
    """
    candidates = []
    for our_index, one in enumerate(ours):
        for their_index, other in enumerate(theirs):
            if one.label != other.label:
                continue
            iou = overlap(one.box, other.box)
            if iou >= least:
                candidates.append((iou, our_index, their_index))
    candidates.sort(key=lambda candidate: candidate[0], reverse=True)

    pairs = []
    our_paired = set[int]()
    their_paired = set[int]()
    for iou, our_index, their_index in candidates:
        if our_index in our_paired or their_index in their_paired:
            continue
        pairs.append((ours[our_index], theirs[their_index], iou))
        our_paired.add(our_index)
        their_paired.add(their_index)
    return pairs


def moved(old: Sequence[Found], new: Sequence[Found]) -> float:
    """Return the share of the scores, from 0 to 1, that is not in the same place under the same label."""
    total = max(sum(each.score for each in old), sum(each.score for each in new))
    if not total:
        return 0.0
    kept = sum(min(before.score, after.score) * iou for before, after, iou in matched(old, new, _ANY_OVERLAP))
    return max(0.0, 1 - kept / total)
