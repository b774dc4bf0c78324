"""More built-in inputs, for when a budget is inside a score's interval. Nothing may calibrate on them."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from exportgate.models.source import SourceModel
from exportgate.pipelines.items import ImageItem, Item, as_type
from exportgate.samples import texts
from exportgate.samples.judging_prose import EVERYDAY, TECHNICAL
from exportgate.tasks.modalities.images import Images
from exportgate.tasks.modalities.special_text import Names, Questions, Searches
from exportgate.tasks.modalities.text import Text

# How many times as many images there are as at first.
_TIMES = 3
_PEOPLE = (
    "Ingrid Solberg, Kwame Boateng, Lucia Moretti, Hassan Karimi, Emma Whitfield, Jin Park, Tomasz Nowak, "
    "Amara Diallo, Robert Hale, Sofia Reyes, Arjun Mehta"
)
_PLACES = (
    "Oslo, Ghana, Buenos Aires, Kyoto, Scotland, Cairo, New Zealand, Lyon, Vietnam, Chicago, the Sahara, Prague, Kerala"
)
_BODIES = (
    "the World Bank, Marlow Steel, Oxford University, UNESCO, Bluefin Shipping, the Ministry of Health, Ashgrove United"
)
_NAMED = (
    "{0} left {2} after six years and settled in {1}.",
    "A letter from {1} reached {0} on Monday.",
    "According to {0}, nobody at {2} had been warned.",
    "Heavy rain in {1} has delayed a visit by {2}.",
    "The prize went to {0}, who grew up in {1}.",
    "Why did {2} close its office in {1}?",
    "Last night {0} thanked {2} for its help.",
    "We met {0} on a bus somewhere in {1}.",
    "Talks between {2} and officials from {1} ended without a deal.",
)
# A question about each of the judging paragraphs, in their order.
_ASKED = (
    "Where did the aunt keep her bees?",
    "What was eating into the concrete?",
    "What did Ilse hear?",
    "Why did towns begin to share one time?",
    "How long should the onions cook?",
    "What was missing from the wardrobe?",
    "Which album is quieter?",
    "Why do people remember their childhood differently?",
    "How was the winning goal scored?",
    "How long does an octopus live?",
    "How much notice must a tenant give?",
    "How many steps does the tower have?",
    "What do households give up first when prices rise?",
    "What is supposed to hurt at the climbing gym?",
    "Which apprentice was given the shop?",
    "When should I see a doctor about my ankle?",
    "Where does recovery start after a crash?",
    "What does the sender do when a packet is lost?",
    "Where are new objects allocated?",
    "What raises the refrigerant's pressure?",
    "How hot must DNA be for its strands to separate?",
    "Which half does the bisection method keep?",
    "How long does a token last by default?",
    "Where are the steel bars placed in a beam?",
    "When did the outage begin?",
    "How fast must a signal be sampled?",
    "What does cross-validation estimate?",
    "What does a page table map?",
    "What does a buffer solution contain?",
    "What does a return value of zero mean?",
    "How is a planet's mass found?",
    "What is reported as a conflict?",
)


def further_inputs(source: SourceModel) -> tuple[Item, ...]:
    """This runs in a worker. There are no more recordings."""
    from exportgate.models.pytorch.study import study

    if isinstance(source.task.modality, Images):
        return _images(source.facts.samples.builtin)
    if not isinstance(source.task.modality, Text):
        return ()
    # They are read as a user's are, so that each task frames them in its own way.
    with tempfile.TemporaryDirectory() as folder:
        rows = (dict(zip(("text", "text_pair"), parts, strict=False)) for parts in _texts(source))
        (file := Path(folder, "inputs.jsonl")).write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        return tuple(
            replace(item, own=False, origin="") for item in study(source.task, source.checkpoint, file).samples.own
        )


def _sentences(paragraph: str) -> list[str]:
    return re.split(r"(?<=[.?]) (?=[A-Z])", " ".join(paragraph.split()))


def _texts(source: SourceModel) -> list[tuple[str, ...]]:
    modality, samples, paragraphs = source.task.modality, source.facts.samples, (*EVERYDAY, *TECHNICAL)
    if isinstance(modality, Names):
        names = [each.split(", ") for each in (_PEOPLE, _PLACES, _BODIES)]
        return [(_NAMED[n % len(_NAMED)].format(*(each[n % len(each)] for each in names)),) for n in range(72)]
    if isinstance(modality, Questions):
        return list(zip(_ASKED, paragraphs, strict=True))
    searches: list[tuple[str, ...]] = [
        (question, passage)
        for question, paragraph, other in zip(_ASKED, paragraphs, paragraphs[::-1], strict=True)
        for passage in (paragraph, _sentences(paragraph)[-1], _sentences(other)[0])
    ]
    if isinstance(modality, Searches):
        return searches
    # T5 is told its task before each text.
    first = samples.builtin[0].label
    prefix = first.removesuffix(texts.SENTENCES[0]) if source.facts.decoder else ""
    single = [(prefix + sentence,) for paragraph in paragraphs for sentence in _sentences(paragraph)]
    return [*single, *searches * bool(samples.ranked)]


def _images(builtin: tuple[Item, ...]) -> tuple[Item, ...]:
    first, seeds = as_type(builtin[0], ImageItem), range(len(builtin), (1 + _TIMES) * len(builtin))
    if first.transcript is None:
        return tuple(replace(first, label=f"picture {seed + 1}", seed=seed) for seed in seeds)
    lines = (" ".join(each.split()[:4]).rstrip(",.:") for text in EVERYDAY + TECHNICAL for each in _sentences(text))
    return tuple(
        replace(first, label=line, seed=seed, transcript=line) for seed, line in zip(seeds, lines, strict=False)
    )
