"""What is kept of an answer so that a later model can be compared with it: small, and readable in a diff."""

from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.parity.answer import Answer

_CHOICES, _STEPS = 5, 12
_DIRECTIONS = 64


@dataclass(frozen=True)
class OutputFingerprint:
    input: str
    # The reply or the label, for people.
    says: str
    # For each step, the likeliest choices as "id:probability", with " | " between steps.
    odds: str = ""
    # For an embedding: its length along each of some fixed directions.
    vector: str = ""


def odds_of(answer: Answer) -> str:
    steps = []
    for logits in answer.logits[:_STEPS].astype(np.float64):
        chances = np.exp(logits - logits.max())
        chances /= chances.sum()
        steps.append(" ".join(f"{id}:{chances[id]:.3f}" for id in np.argsort(-chances, kind="stable")[:_CHOICES]))
    return " | ".join(steps)


def vector_of(embedding: Array) -> str:
    # NumPy promises that this generator's stream will never change, which a stored baseline needs.
    directions = np.random.RandomState(0).standard_normal((_DIRECTIONS, len(embedding)))
    return " ".join(f"{value:.3f}" for value in directions @ embedding / max(float(np.linalg.norm(embedding)), 1e-12))


def drift(old: OutputFingerprint, new: OutputFingerprint) -> float:
    """From 0 to 1: the share of probability that has moved, or for embeddings, 1 minus the cosine."""
    if bool(old.vector) != bool(new.vector):
        return 1.0
    if old.vector:
        first, second = (np.array(each.vector.split(), float) for each in (old, new))
        return float(np.clip(1 - first @ second / max(np.sqrt((first @ first) * (second @ second)), 1e-12), 0, 1))
    moved = []
    for before, after in zip(_steps(old.odds), _steps(new.odds), strict=False):
        # A choice that one side does not list is no likelier there than the last that it does.
        gaps = [
            abs(before[id] - after[id]) if id in after else max(0, before[id] - min(after.values())) for id in before
        ]
        gaps += [max(0, after[id] - min(before.values())) for id in after if id not in before]
        moved.append(min(1.0, (sum(gaps) + abs(sum(before.values()) - sum(after.values()))) / 2))
        if next(iter(before)) != next(iter(after)):
            # From here on the two continue different texts.
            break
    return float(np.mean(moved))


def _steps(odds: str) -> list[dict[str, float]]:
    return [{pair.split(":")[0]: float(pair.split(":")[1]) for pair in step.split()} for step in odds.split("|")]
