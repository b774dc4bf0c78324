"""Each task's own measure of quality: error rates for what is read, cosines and neighbours for embeddings."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from exportgate.core.arrays import Array
from exportgate.parity.answer import Answer
from exportgate.parity.fingerprint import OutputFingerprint, odds_of, vector_of
from exportgate.tasks import Score
from exportgate.tasks.encoding.facts import Facts, Item
from exportgate.tasks.encoding.probe import Probe

_EXAMPLES = 5


def score(facts: Facts, probes: Sequence[Probe], ours: Sequence[Answer], theirs: Sequence[Answer]) -> Score:
    items, rate = [probe.items[0] for probe in probes], facts.kind.error_rate
    if facts.kind.head == "none":
        return _embeddings(items, *([embedding(facts, answer) for answer in side] for side in (ours, theirs)))
    said, meant = ([says(facts, answer) for answer in side] for side in (ours, theirs))
    metrics = {rate: error_rate(said, meant, rate)} if rate else {}
    if rate and (known := [index for index, item in enumerate(items) if item.transcript is not None]):
        transcripts = [str(items[index].transcript) for index in known]
        after, before = (
            error_rate([_loose(side[i], rate) for i in known], [_loose(t, rate) for t in transcripts], rate)
            for side in (said, meant)
        )
        metrics |= {f"{'own_' * items[0].own}transcript_{rate}": after, f"reference_{rate}": before}
        metrics |= {f"added_{rate}": max(0, after - before), "transcripts": len(known)}

    def wrongness(index: int) -> tuple[float, float]:
        transcript, unit = _loose(items[index].transcript or said[index], rate), rate or "cer"
        return error_rate([said[index]], [meant[index]], unit), error_rate(
            [_loose(said[index], rate)], [transcript], unit
        )

    worst = sorted(range(len(items)), key=wrongness, reverse=True)[:_EXAMPLES]
    return Score(metrics, [_example(facts, items[index], said[index], meant[index]) for index in worst])


def error_rate(said: Sequence[str], meant: Sequence[str], rate: str) -> float:
    """Edits over the length of what was meant: in characters for "cer", in words for "wer"."""
    from rapidfuzz.distance import Levenshtein

    ours, theirs = (
        [_loose(text, rate).split() if rate == "wer" else text.strip() for text in side] for side in (said, meant)
    )
    return float(sum(map(Levenshtein.distance, ours, theirs)) / max(1, sum(map(len, theirs))))


def _loose(text: str, rate: str | None) -> str:
    """Models write case and spaces in their own way, and speech has no punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join((re.sub(r"[^\w\s']", " ", text) if rate == "wer" else text).split())


def says(facts: Facts, answer: Answer) -> str:
    if facts.kind.head != "classifier":
        return answer.text.strip()
    scores = answer.logits[0]
    return facts.labels[scores.argmax()] if len(facts.labels) == len(scores) else f"{scores[-1]:.2f}"


def _example(facts: Facts, item: Item, said: str, meant: str) -> dict[str, str]:
    example = {"input": item.label, "artifact": said, "reference": meant}
    if item.transcript is not None:
        example["transcript"] = item.transcript
    if facts.kind.reads in ("lines", "pictures"):
        from exportgate.tasks.encoding.feeding import image_of
        from exportgate.tasks.encoding.images import thumbnail

        example["image"] = thumbnail(image_of(facts.kind, item, facts.inputs_path))
    return example


def embedding(facts: Facts, answer: Answer) -> Array:
    states = answer.sketch.astype(np.float64)
    pooled = {"cls": states[0], "lasttoken": states[-1], "max": states.max(0)}.get(facts.pooling, states.mean(0))
    return np.asarray(pooled / max(np.linalg.norm(pooled), 1e-12))


def _embeddings(items: Sequence[Item], ours: Sequence[Array], theirs: Sequence[Array]) -> Score:
    cosines = np.nan_to_num(np.sum(np.multiply(ours, theirs), axis=1), nan=-1)
    metrics = {"cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}
    if len(items) < 3:
        return Score(metrics)
    found, right = (np.inner(side, side) - 3 * np.eye(len(items)) for side in (ours, theirs))
    nearest = np.nan_to_num(found).argmax(1)
    # Two texts that the reference finds equally near are both right.
    agree = right[np.arange(len(items)), nearest] >= right.max(1) - 1e-6
    examples = [
        {"input": items[i].label, "artifact": f"nearest to: {items[nearest[i]].label}"}
        | {"reference": f"nearest to: {items[right[i].argmax()].label}"}
        for i in np.flatnonzero(~agree)[:_EXAMPLES]
    ]
    return Score(metrics | {"neighbours": float(agree.mean())}, examples)


def fingerprint(facts: Facts, probe: Probe, answer: Answer) -> OutputFingerprint:
    label = probe.items[0].label
    if facts.kind.head == "none":
        return OutputFingerprint(label, "", vector=vector_of(embedding(facts, answer)))
    return OutputFingerprint(label, says(facts, answer), odds_of(answer))
