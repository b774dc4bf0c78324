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
from exportgate.pipelines.items import AudioItem, ImageItem, Item, MediaItem, as_type, ids_of, size_of
from exportgate.pipelines.token_plan import is_image
from exportgate.probes.probe_maker import is_affordable
from exportgate.samples import texts
from exportgate.tasks.modalities import chats, images
from exportgate.tasks.modalities.audio import sound_of
from exportgate.tasks.modalities.text import TextReader

# How many of the user's inputs are answered, and how many are only tokenized.
_ANSWERED = 3
_TOKENIZED = 200
# The most tokens in an input. Libraries cut longer ones in their own ways.
_LONGEST = 128
# Tokenizers differ most on runs of whitespace, digits and apostrophes.
_SPACES = "  Two  spaces,\ta tab\n\nand 12345 or 3.14, isn't it? "


# One of the user's inputs: its one or two texts, and the file and line that it is from.
OwnText = tuple[Sequence[str], str]


@dataclass(frozen=True, eq=False)
class Case:
    """One request to a serving library."""

    label: str
    query: Query
    # The same input as our own loop takes it, if the model has an encoder or a vision encoder.
    item: Item | None = None
    # Whether it is one of the user's inputs.
    is_own: bool = False


@dataclass(frozen=True)
class Cases:
    """All the requests to a serving library."""

    # Those that are answered one at a time.
    alone: Sequence[Case]
    # Rows of different lengths, which are answered together.
    batch: Sequence[Case]
    # Those that are only tokenized.
    tokenized: Sequence[Case] = ()


def make_cases(source: SourceModel, model: Any, tokenizer: Any, processor: Any) -> Cases:
    """Return the requests that suit a model. `processor` is None unless it takes images or sound."""
    if source.task.pipeline.has_vision:
        return _for_vision_language(source)
    if processor is not None:
        return _for_media(source, processor)
    if source.task.pipeline.encoder:
        return _for_text_encoder(source, model, tokenizer)
    return _for_causal_model(source, tokenizer)


def second_turn(first: Case, reply: str) -> Case:
    """Return a request that goes on from an earlier one and its reply."""
    if not first.query.chat:
        return Case("a prompt that goes on", Query(f"{first.query.text}{reply}\n{texts.OPENINGS[1]}"))
    answer = {"role": "assistant", "content": reply}
    question = {"role": "user", "content": "And before it is ripe?"}
    return Case("a second turn", Query(chat=(*first.query.chat, answer, question)))


def _for_vision_language(source: SourceModel) -> Cases:
    samples = source.facts.samples
    prompts = (*samples.alone[:2], *samples.own[:_ANSWERED])
    return Cases([_prompt_with_images(source, item) for item in prompts], ())


def _for_media(source: SourceModel, processor: Any) -> Cases:
    samples = source.facts.samples
    items = (*samples.builtin[:2], *samples.own[:_ANSWERED])
    cases = [_media(source, as_type(item, MediaItem), processor) for item in items]
    if size_of(samples.builtin[0]):
        # Padding a recording changes what some models hear.
        return Cases(cases, ())
    return Cases(cases, cases[:2])


def _for_causal_model(source: SourceModel, tokenizer: Any) -> Cases:
    own = _own_texts(source, tokenizer)
    own_prompts = [_text(parts[0], origin) for parts, origin in own]
    prompts = [_text(texts.OPENINGS[0]), *own_prompts[:_ANSWERED]]
    tokenized = [_text(text) for text in (*texts.MULTILINGUAL, _SPACES)] + own_prompts[_ANSWERED:]
    crossing = _across_the_switch(source, tokenizer)
    if not tokenizer.chat_template:
        return Cases([_text(texts.GREETING), *prompts, *crossing], [_text("Once"), *prompts[:2]], tokenized)
    questions = [_chat(texts.QUESTIONS[0])] + [_chat(parts[0], origin) for parts, origin in own[:1]]
    return Cases([*questions, *prompts, *crossing], [_chat("Hi"), *questions], [*tokenized, *_conversations(tokenizer)])


def _for_text_encoder(source: SourceModel, model: Any, tokenizer: Any) -> Cases:
    samples = source.facts.samples
    pipeline = source.task.pipeline
    make_item = TextReader(source.checkpoint, model, pipeline).item

    def case(*parts: str, origin: str = "") -> Case:
        item = make_item(*parts, origin=origin)
        return Case(item.name, Query(parts[0], "".join(parts[1:])), item, item.own)

    takes_pairs = bool(samples.ranked) or source.task.name == "question-answering"
    question, *passages = texts.SEARCHES[0]
    if takes_pairs:
        builtin = [case(question, passage) for passage in passages[:3]]
    elif pipeline.decoder:
        # An encoder-decoder's own samples have the prefix that it needs.
        builtin = [case(item.label) for item in samples.builtin[:3]]
    else:
        builtin = [case(sentence) for sentence in texts.SENTENCES[:3]]

    tokenized = []
    for text in (*texts.MULTILINGUAL, _SPACES):
        made = case(question, text) if takes_pairs else case(text)
        if made.item and len(ids_of(made.item)) <= _longest(source):
            tokenized.append(made)

    part_count = 2 if takes_pairs else 1
    own = [case(*parts, origin=origin) for parts, origin in _own_texts(source, tokenizer) if len(parts) == part_count]
    return Cases([*builtin, *own[:_ANSWERED]], builtin, [*tokenized, *own[_ANSWERED:]])


def _own_texts(source: SourceModel, tokenizer: Any) -> list[OwnText]:
    """Return those of the user's inputs that are short enough for every library to take whole."""
    if not source.inputs:
        return []
    own = read_texts(source.inputs, "never" if source.task.pipeline.decoder else "possible").with_origins
    longest = _longest(source)
    short: list[OwnText] = [entry for entry in own if len(tokenizer(*entry[0])["input_ids"]) <= longest]
    return short[:_TOKENIZED]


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
    """Return the most tokens that an input may have, which leaves half of a short context for the reply."""
    if source.facts.max_length:
        return min(_LONGEST, source.facts.max_length // 2)
    return _LONGEST


def _text(text: str, origin: str = "") -> Case:
    return Case(name_input(text, origin), Query(text), is_own=bool(origin))


def _chat(text: str, origin: str = "") -> Case:
    query = Query(chat=({"role": "user", "content": text},))
    return Case(f"the chat {name_input(text, origin)}", query, is_own=bool(origin))


def _conversations(tokenizer: Any) -> Iterator[Case]:
    """Yield the longer chats that the tokenizer's template takes. Some refuse a system message."""
    import jinja2

    for label, chat in (("with a system message", texts.CONVERSATION), ("of several turns", texts.CONVERSATION[1:])):
        try:
            tokenizer.apply_chat_template(list(chat), tokenize=False)
        except jinja2.TemplateError:
            continue
        yield Case(f"a chat {label}", Query(chat=tuple(chat)))


def _media(source: SourceModel, item: MediaItem, processor: Any) -> Case:
    rate = getattr(processor, "sampling_rate", None)
    if rate:
        sound = sound_of(as_type(item, AudioItem), source.inputs, rate)
        # Libraries transcribe the rest of a long recording in ways of their own.
        query = Query(sound=sound[: getattr(processor, "n_samples", None)])
    else:
        image = images.image_of(as_type(item, ImageItem), source.inputs)
        query = Query(images=(np.asarray(image),))
    return Case(item.name, query, item, item.own)


def _prompt_with_images(source: SourceModel, item: Item) -> Case:
    assert source.facts.vision
    tokens = dict.fromkeys(token for token in item.opening if is_image(token))
    shown = [source.facts.vision.image(token).item for token in tokens]
    # A prompt's label is those of its images and then its question.
    question = item.label.removeprefix("".join(f"{image.label} + " for image in shown))
    pixels = tuple(np.asarray(chats.image_of(image, source.inputs)) for image in shown)
    return Case(item.name, Query(question, images=pixels), item, item.own)
