"""What is sent to a serving library: a few built-in inputs and the user's own, as they are before any tokenizer."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from exportgate.core.private import name_input
from exportgate.inputs.files import read_texts
from exportgate.models.base import Query
from exportgate.models.source import SourceModel
from exportgate.pipelines.items import ImageItem, Item, MediaItem, as_type, ids_of, size_of
from exportgate.probes.probe_maker import is_affordable
from exportgate.samples import texts
from exportgate.tasks.modalities import chats, images
from exportgate.tasks.modalities.audio import SPEECH, read_sound
from exportgate.tasks.modalities.media import own_file
from exportgate.tasks.modalities.text import item_maker

# How many of the user's inputs are answered, and how many only tokenized. Libraries cut longer ones in their own ways.
_ANSWERED, _TOKENIZED, _LONGEST = 3, 200, 128
_SPACES = "  Two  spaces,\ta tab\n\nand 12345 or 3.14, isn't it? "


@dataclass(frozen=True, eq=False)
class Case:
    label: str
    query: Query
    # The same as our own loop takes it, if the model has an encoder or a tower.
    item: Item | None = None
    # Whether it is one of the user's inputs.
    is_own: bool = False


@dataclass(frozen=True)
class Cases:
    alone: Sequence[Case]
    # Rows of different lengths, and inputs that are only tokenized.
    batch: Sequence[Case]
    tokenized: Sequence[Case] = ()


def make_cases(source: SourceModel, model: Any, tokenizer: Any, processor: Any) -> Cases:
    samples, pipeline = source.facts.samples, source.task.pipeline
    if pipeline.has_vision:
        return Cases([_shown(source, item) for item in (*samples.alone[:2], *samples.own[:_ANSWERED])], ())
    if processor is not None:
        cases = [
            _media(source, as_type(item, MediaItem), processor)
            for item in (*samples.builtin[:2], *samples.own[:_ANSWERED])
        ]
        # Padding a recording changes what some models hear.
        return Cases(cases, () if size_of(samples.builtin[0]) else cases[:2])
    own = read_texts(source.inputs, "never" if pipeline.decoder else "possible").with_origins if source.inputs else []
    own = [(parts, origin) for parts, origin in own if len(tokenizer(*parts)["input_ids"]) <= _longest(source)]
    own = own[:_TOKENIZED]
    if pipeline.encoder:
        return _for_an_encoder(source, model, own)
    mine = [_text(parts[0], origin) for parts, origin in own]
    prompts = [_text(texts.OPENINGS[0]), *mine[:_ANSWERED]]
    spelt = [*map(_text, (*texts.MULTILINGUAL, _SPACES)), *mine[_ANSWERED:]]
    crossing = _across_the_switch(source, tokenizer)
    if not tokenizer.chat_template:
        return Cases([_text(texts.GREETING), *prompts, *crossing], [_text("Once"), *prompts[:2]], spelt)
    asked = [_chat(texts.QUESTIONS[0]), *(_chat(parts[0], origin) for parts, origin in own[:1])]
    return Cases([*asked, *prompts, *crossing], [_chat("Hi"), *asked], [*spelt, *_conversations(tokenizer)])


def second_turn(first: Case, reply: str) -> Case:
    if not first.query.chat:
        return Case("a prompt that goes on", Query(f"{first.query.text}{reply}\n{texts.OPENINGS[1]}"))
    more = {"role": "assistant", "content": reply}, {"role": "user", "content": "And before it is ripe?"}
    return Case("a second turn", Query(chat=(*first.query.chat, *more)))


def _across_the_switch(source: SourceModel, tokenizer: Any) -> list[Case]:
    """Return a prompt that ends just before the RoPE switch at which `generate()` recomputes its cache, if any."""
    switch = source.facts.decoder.recomputes_past if source.facts.decoder else None
    if switch is None or not is_affordable(source.facts, switch):
        return []
    words = texts.PASSAGE.split()
    words *= switch // len(words) + 1

    def length(count: int) -> int:
        return len(tokenizer(" ".join(words[:count]))["input_ids"])

    fitting = bisect.bisect_right(range(len(words)), switch, key=length) - 1
    return [Case(f"a reply across the RoPE switch at {switch}", Query(" ".join(words[:fitting])))]


def _longest(source: SourceModel) -> int:
    return min(_LONGEST, (source.facts.max_length or 2 * _LONGEST) // 2)


def _text(text: str, origin: str = "") -> Case:
    return Case(name_input(text, origin), Query(text), is_own=bool(origin))


def _chat(text: str, origin: str = "") -> Case:
    return Case(
        f"the chat {name_input(text, origin)}", Query(chat=({"role": "user", "content": text},)), is_own=bool(origin)
    )


def _conversations(tokenizer: Any) -> Iterator[Case]:
    import jinja2

    for label, chat in (("with a system message", texts.CONVERSATION), ("of several turns", texts.CONVERSATION[1:])):
        try:
            tokenizer.apply_chat_template(list(chat), tokenize=False)
        except jinja2.TemplateError:
            continue
        yield Case(f"a chat {label}", Query(chat=tuple(chat)))


def _for_an_encoder(source: SourceModel, model: Any, own: Sequence[tuple[Sequence[str], str]]) -> Cases:
    samples, pipeline = source.facts.samples, source.task.pipeline
    item = item_maker(source.checkpoint, model, pipeline)
    paired = bool(samples.ranked) or source.task.name == "question-answering"

    def case(*parts: str, origin: str = "") -> Case:
        made = item(*parts, origin=origin)
        return Case(made.name, Query(parts[0], "".join(parts[1:])), made, made.own)

    question, *passages = texts.SEARCHES[0]
    # An encoder-decoder's own samples have the prefix that it needs.
    sentences = [each.label for each in samples.builtin] if pipeline.decoder else texts.SENTENCES
    builtin = [case(question, each) for each in passages[:3]] if paired else [case(each) for each in sentences[:3]]
    mine = [case(*parts, origin=origin) for parts, origin in own if len(parts) == 1 + paired]
    spelt = [case(*[question] * paired, text) for text in (*texts.MULTILINGUAL, _SPACES)]
    fitting = [each for each in spelt if each.item and len(ids_of(each.item)) <= _longest(source)]
    return Cases([*builtin, *mine[:_ANSWERED]], builtin, [*fitting, *mine[_ANSWERED:]])


def _media(source: SourceModel, item: MediaItem, processor: Any) -> Case:
    if rate := getattr(processor, "sampling_rate", None):
        sound = read_sound(own_file(item, source.inputs if item.own else SPEECH), rate)
        # Libraries transcribe the rest of a long recording in ways of their own.
        query = Query(sound=sound[: getattr(processor, "n_samples", None)])
    else:
        query = Query(images=(np.asarray(images.image_of(as_type(item, ImageItem), source.inputs)),))
    return Case(item.name, query, item, item.own)


def _shown(source: SourceModel, item: Item) -> Case:
    assert source.facts.vision
    images = [source.facts.vision.image(token).item for token in dict.fromkeys(item.opening) if token < -1]
    question = item.label.removeprefix("".join(f"{image.label} + " for image in images))
    shown = tuple(np.asarray(chats.image_of(image, source.inputs)) for image in images)
    return Case(item.name, Query(question, images=shown), item, item.own)
