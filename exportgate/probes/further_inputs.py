"""More built-in inputs, for when a budget is inside a score's interval. Nothing may calibrate on them."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from exportgate.models.source import SourceModel
from exportgate.pipelines.items import ImageItem, Item, as_type
from exportgate.samples import further_texts, texts
from exportgate.samples.judging_texts import EVERYDAY, TECHNICAL
from exportgate.tasks.modalities.images import Images
from exportgate.tasks.modalities.special_text import Names, Questions, Searches
from exportgate.tasks.modalities.text import Text

# How many further images there are for each built-in one.
_IMAGES_PER_BUILTIN = 3
_NAMED_SENTENCES = 72
# The number of words in an image of printed text.
_WORDS_PER_LINE = 4


def further_inputs(source: SourceModel) -> tuple[Item, ...]:
    """Return more images or texts for a model. There are no more recordings. This runs in a worker."""
    if isinstance(source.task.modality, Images):
        return _images(source.facts.samples.builtin)
    if isinstance(source.task.modality, Text):
        return _read_as_inputs(source, _texts(source))
    return ()


def _read_as_inputs(source: SourceModel, rows: list[tuple[str, ...]]) -> tuple[Item, ...]:
    """Return texts and pairs as items. They are read as a user's are, so that each task frames them in its own way."""
    from exportgate.models.pytorch.study import study

    lines = [json.dumps(dict(zip(("text", "text_pair"), parts, strict=False))) for parts in rows]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "inputs.jsonl")
        file.write_text("\n".join(lines), encoding="utf-8")
        items = study(source.task, source.checkpoint, file).samples.own
    return tuple(replace(item, own=False, origin="") for item in items)


def _texts(source: SourceModel) -> list[tuple[str, ...]]:
    modality = source.task.modality
    if isinstance(modality, Names):
        return _sentences_with_names()
    if isinstance(modality, Questions):
        return list(zip(further_texts.QUESTIONS, _paragraphs(), strict=True))
    if isinstance(modality, Searches):
        return _searches()
    samples = source.facts.samples
    # T5 is told its task before each text.
    prefix = samples.builtin[0].label.removesuffix(texts.SENTENCES[0]) if source.facts.decoder else ""
    rows: list[tuple[str, ...]] = [(prefix + sentence,) for sentence in _all_sentences()]
    if samples.ranked:
        rows += _searches()
    return rows


def _sentences_with_names() -> list[tuple[str, ...]]:
    """Return sentences that each name some of a person, a place and an organisation."""
    name_lists = (further_texts.PEOPLE, further_texts.PLACES, further_texts.ORGANISATIONS)
    templates = further_texts.NAME_TEMPLATES
    rows: list[tuple[str, ...]] = []
    for number in range(_NAMED_SENTENCES):
        template = templates[number % len(templates)]
        chosen = [names[number % len(names)] for names in name_lists]
        rows.append((template.format(*chosen),))
    return rows


def _searches() -> list[tuple[str, ...]]:
    """Return each question with its own paragraph, with that paragraph's last sentence, and with an unrelated one."""
    paragraphs = _paragraphs()
    pairs: list[tuple[str, ...]] = []
    for question, paragraph, other in zip(further_texts.QUESTIONS, paragraphs, reversed(paragraphs), strict=True):
        for passage in (paragraph, _sentences(paragraph)[-1], _sentences(other)[0]):
            pairs.append((question, passage))
    return pairs


def _images(builtin: tuple[Item, ...]) -> tuple[Item, ...]:
    """Return images that are drawn from further seeds, with a line of print if the built-in ones have one."""
    first = as_type(builtin[0], ImageItem)
    seeds = range(len(builtin), (1 + _IMAGES_PER_BUILTIN) * len(builtin))
    if first.transcript is None:
        return tuple(replace(first, label=f"picture {seed + 1}", seed=seed) for seed in seeds)
    images = []
    for seed, sentence in zip(seeds, _all_sentences(), strict=False):
        line = " ".join(sentence.split()[:_WORDS_PER_LINE]).rstrip(",.:")
        images.append(replace(first, label=line, seed=seed, transcript=line))
    return tuple(images)


def _paragraphs() -> tuple[str, ...]:
    return (*EVERYDAY, *TECHNICAL)


def _sentences(paragraph: str) -> list[str]:
    return re.split(r"(?<=[.?]) (?=[A-Z])", " ".join(paragraph.split()))


def _all_sentences() -> list[str]:
    return [sentence for paragraph in _paragraphs() for sentence in _sentences(paragraph)]
