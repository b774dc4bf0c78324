"""What a model answered before and answers now, in its task's own terms, for the inputs that moved most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from exportgate.metrics.fingerprint import OutputFingerprint, drift, likeliest_ids
from exportgate.metrics.found import loaded
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.readings import Spell
from exportgate.plan.setup import Setup

# How many neighbours describe an embedding, and how many characters are shown of each and of an input.
_NEAREST = 2
_SHOWN = 48
_LONGEST_INPUT = 160


@dataclass(frozen=True)
class Example:
    # Its file and line. A built-in input has none.
    origin: str
    input: str
    before: str
    now: str
    drift: float

    def as_row(self) -> dict[str, str]:
        """Return it as report.json has it."""
        row = {"input": self.input, "before": self.before, "now": self.now, "drift": f"{self.drift:.2g}"}
        return {"from": self.origin or "a built-in input", **row}


def examples(
    setup: Setup,
    answers: Answers,
    probes: Sequence[Probe],
    before: Sequence[OutputFingerprint],
    now: Sequence[OutputFingerprint],
    shown: Sequence[int],
) -> list[Example]:
    """Return the inputs at the places `shown`, each with both of its answers in words."""
    # A baseline holds none of the user's text, so today's inputs lend it theirs.
    before = [replace(answer, input=probe.label) for answer, probe in zip(before, probes, strict=True)]
    found = []
    for index in shown:
        if not before[index].says:
            before[index] = replace(before[index], says=_recalled(setup, answers, before[index]))
        probe, size = probes[index], drift(before[index], now[index])
        words = in_words(before, index), in_words(now, index)
        found.append(Example(probe.origin, probe.label[:_LONGEST_INPUT], *words, size))
    return found


def _recalled(setup: Setup, answers: Answers, answer: OutputFingerprint) -> str:
    """Return as much of a baseline's answer as can be told without its text."""
    if answer.found:
        return "; ".join(f"{each.label} at {each.box[0]}-{each.box[2]}".strip() for each in loaded(answer.found))
    if answer.odds and setup.source.task.pipeline.decoder:
        (text,) = answers.get(Spell((tuple(likeliest_ids(answer)),)))
        return text
    return "(not in the baseline)"


def in_words(answers: Sequence[OutputFingerprint], index: int) -> str:
    """Return one answer in words. An embedding and a rank mean something only beside the other answers."""
    answer = answers[index]
    if answer.vector:
        return _neighbours(answers, index)
    rivals = [float(each.score) for each in answers if answer.query and each.query == answer.query]
    if len(rivals) > 1:
        place = 1 + sum(score > float(answer.score) for score in rivals)
        return f"rank {place} of {len(rivals)} ({answer.says})"
    return answer.says


def _neighbours(answers: Sequence[OutputFingerprint], index: int) -> str:
    others = [number for number, each in enumerate(answers) if number != index and each.vector]
    if not others:
        return f"a vector along [{', '.join(answers[index].vector.split()[:4])}, ...]"
    vectors = np.array([answers[number].vector.split() for number in (index, *others)], float)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    nearest = np.argsort(-vectors[1:] @ vectors[0], kind="stable")[:_NEAREST]
    texts = (answers[others[place]].input for place in nearest)
    return "nearest to: " + " | ".join(text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..." for text in texts)
