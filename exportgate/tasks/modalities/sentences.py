"""Text as sentence-transformers' `encode` feeds it: after the default prompt, and cut to `max_seq_length`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.inputs.files import Texts, read_texts
from exportgate.pipelines.facts import Samples, Tokens
from exportgate.pipelines.items import Item, TextItem, as_type
from exportgate.samples import texts
from exportgate.sources.config_files import longest_input
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules, settings_of
from exportgate.tasks.modalities.text import Text, TextReader

# A tokenizer with no limit has a `model_max_length` of 1e30, which is too large to truncate to.
_NO_LIMIT = 2**31


class Sentences(Text):
    """Single texts for an embedder."""

    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        given = read_texts(own, "possible")
        if given.has_pairs:
            given = _pairs_apart(given)
        builtin = [reader.item(text) for text in texts.SENTENCES]
        samples = reader.samples(builtin, reader.own_items(given), given.notes)
        modules = SentenceModules.read(reader.checkpoint.folder)
        return _as_the_library_feeds(samples, reader, modules) if modules.stated else samples


def _pairs_apart(given: Texts) -> Texts:
    """Return each different text by itself, since an embedder is served a query and a passage apart."""
    first_origins: dict[tuple[str, ...], str] = {}
    for parts, origin in given.with_origins:
        for text in parts:
            first_origins.setdefault((text,), origin)
    notes = (*given.notes, "the two texts of each pair are embedded apart")
    return Texts(list(first_origins), list(first_origins.values()), notes)


def _as_the_library_feeds(samples: Samples, reader: TextReader, modules: SentenceModules) -> Samples:
    limit = _max_seq_length(reader)

    def tokenize(item: Item, max_length: int) -> Tokens:
        text = modules.prompt + item.label
        if modules.lower_case:
            text = text.lower()
        return tuple(reader.tokenizer(text, truncation=True, max_length=max_length)["input_ids"])

    def as_fed(items: Sequence[Item]) -> tuple[TextItem, ...]:
        return tuple(replace(as_type(item, TextItem), ids=tokenize(item, limit), spans=()) for item in items)

    notes = list(samples.notes)
    cut_count = sum(len(tokenize(item, limit + 1)) > limit for item in samples.own)
    if cut_count:
        notes.append(f"{cut_count} of your inputs cut to max_seq_length = {limit}")
    notes += _prompt_notes(modules)
    return replace(
        samples,
        builtin=as_fed(samples.builtin),
        own=as_fed(samples.own),
        natural=as_fed(samples.natural),
        multilingual=as_fed(samples.multilingual),
        notes=tuple(notes),
    )


def _max_seq_length(reader: TextReader) -> int:
    """Return the length that the library cuts texts to, or that of the model's positions if that is less."""
    folder = reader.checkpoint.folder
    stated = settings_of(folder).get("max_seq_length") or reader.tokenizer.model_max_length
    return min(limit for limit in (stated, longest_input(folder), _NO_LIMIT) if limit and limit > 0)


def _prompt_notes(modules: SentenceModules) -> list[str]:
    settings = settings_of(modules.folder)
    notes = []
    if modules.prompt:
        notes.append(f"each text follows the prompt {modules.prompt!r}")
    other_prompts = set((settings.get("prompts") or {}).values()) - {modules.prompt, ""}
    if other_prompts and not modules.include_prompt:
        notes.append(f"include_prompt is false, so after another prompt {OUTPUT} is not the library's")
    if "message" in (settings.get("modality_config") or ()):
        notes.append("texts are fed without the chat template that the library puts around them")
    return notes
