"""Text as sentence-transformers' `encode` feeds it: after the default prompt, and cut to `max_seq_length`."""

from dataclasses import replace
from pathlib import Path

from exportgate.inputs.files import read_texts
from exportgate.inputs.searches import read_search
from exportgate.pipelines.facts import Samples, Tokens
from exportgate.pipelines.gold import Gold, SearchPassage, SearchQuery
from exportgate.pipelines.items import Item, TextItem, as_type
from exportgate.samples import texts
from exportgate.sources.config_files import longest_input
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules, settings_of
from exportgate.tasks.modalities.text import Text, TextReader

# A tokenizer with no limit has a `model_max_length` of 1e30, which is too large to truncate to.
_NO_LIMIT = 2**31
# The prompts that sentence-transformers' `encode_document` looks for, in order.
_PASSAGE_PROMPT_NAMES = ("document", "passage", "corpus")


class Sentences(Text):
    """Single texts for an embedder. It is served a query and its passages apart, so that is how pairs are read."""

    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        given = read_texts(own, "possible")
        search = read_search(given)
        builtin = [reader.item(text) for text in texts.SENTENCES]
        own_items = [reader.item(each.text, origin=each.origin) for each in search.texts]
        samples = reader.samples(builtin, own_items, (*given.notes, *search.notes))
        samples = replace(samples, gold=tuple(each.role for each in search.texts))
        modules = SentenceModules.read(reader.checkpoint.folder)
        if modules.stated or reader.checkpoint.prompts:
            return _as_the_library_feeds(samples, reader, modules)
        return samples


def _as_the_library_feeds(samples: Samples, reader: TextReader, modules: SentenceModules) -> Samples:
    limit = _max_seq_length(reader)
    query_prompt, passage_prompt = _search_prompts(reader, modules)

    def tokenize(item: Item, prompt: str, max_length: int) -> Tokens:
        text = prompt + item.label
        if modules.lower_case:
            text = text.lower()
        return tuple(reader.tokenizer(text, truncation=True, max_length=max_length)["input_ids"])

    def as_fed(item: Item, prompt: str = modules.prompt) -> TextItem:
        return replace(as_type(item, TextItem), ids=tokenize(item, prompt, limit), spans=())

    def prompt_for(role: Gold | None) -> str:
        if isinstance(role, SearchQuery):
            return query_prompt
        if isinstance(role, SearchPassage):
            return passage_prompt
        # e5 and its like put a query's prefix before a text that is neither.
        return dict(reader.checkpoint.prompts).get("query", modules.prompt)

    own = list(zip(samples.own, map(prompt_for, samples.gold), strict=True))
    notes = list(samples.notes)
    cut_count = sum(len(tokenize(item, prompt, limit + 1)) > limit for item, prompt in own)
    if cut_count:
        notes.append(f"{cut_count} of your inputs cut to max_seq_length = {limit}")
    if any(prompt != modules.prompt for _, prompt in own):
        notes.append(f"your queries follow {query_prompt!r}, and your passages {passage_prompt!r}")
    notes += _prompt_notes(modules)
    return replace(
        samples,
        builtin=tuple(map(as_fed, samples.builtin)),
        own=tuple(as_fed(item, prompt) for item, prompt in own),
        natural=tuple(map(as_fed, samples.natural)),
        multilingual=tuple(map(as_fed, samples.multilingual)),
        notes=tuple(notes),
    )


def _search_prompts(reader: TextReader, modules: SentenceModules) -> tuple[str, str]:
    """Return the prefix of a query and that of a passage: the matrix's, or else those that the checkpoint declares."""
    declared = settings_of(modules.folder).get("prompts") or {}
    of_passages = next((declared[name] for name in _PASSAGE_PROMPT_NAMES if declared.get(name)), modules.prompt)
    in_matrix = dict(reader.checkpoint.prompts)
    return in_matrix.get("query", declared.get("query") or modules.prompt), in_matrix.get("document", of_passages)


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
