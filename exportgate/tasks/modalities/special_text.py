"""Text of a kind that a task needs: with names in it, a gap, a passage to search, or passages to rank."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.errors import GateError
from exportgate.core.private import name_input
from exportgate.inputs.files import Pairs, Texts, read_texts
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import Item, QuestionItem, TextItem, query_of
from exportgate.pipelines.pipeline import Pipeline
from exportgate.samples import task_texts, texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.heads.finder import tokenizer_of
from exportgate.tasks.modalities.text import Text, item_maker

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Inputs = Sequence[tuple[str, ...]]
_MASK = re.compile(r"\[MASK\]|<mask>", re.IGNORECASE)


class _Special(Text):
    """It has inputs of its own. Scripts, and the text that probes are made of, are as for any encoder."""

    pairs: Pairs = "never"

    @abstractmethod
    def builtin(self) -> Inputs: ...

    def item(self, make: Callable[..., TextItem], parts: tuple[str, ...], checkpoint: Checkpoint) -> Item:
        return make(*parts)

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        given, make = read_texts(own, self.pairs) if own else Texts([], []), item_maker(checkpoint, model, pipeline)
        for parts, origin in given.with_origins:
            if len(parts) == 1 and self.pairs == "expected":
                raise GateError(
                    f"{name_input(parts[0], origin)} has no second text, and this task reads two. Give .jsonl or .csv "
                    "with `query` and `passage`, or `question` and `context`."
                )
        builtin = tuple(self.item(make, parts, checkpoint) for parts in self.builtin())
        items = tuple(
            replace(self.item(make, parts, checkpoint), own=True, origin=origin) for parts, origin in given.with_origins
        )
        plain, ranked = (
            super().read(checkpoint, model, pipeline, None),
            tuple(each for each in builtin if query_of(each)),
        )
        notes = (*given.notes, *self.notes(given.inputs, checkpoint))
        return replace(plain, builtin=builtin, natural=builtin, own=items, ranked=ranked, notes=notes)

    def notes(self, inputs: Inputs, checkpoint: Checkpoint) -> tuple[str, ...]:
        return ()


class Searches(_Special):
    pairs = "expected"

    def builtin(self) -> Inputs:
        return [(query, each) for query, *passages in texts.SEARCHES for each in passages]


class Questions(_Special):
    pairs = "expected"

    def builtin(self) -> Inputs:
        paragraphs = texts.PASSAGE.split("\n\n")
        short = [(query, " ".join(rest[n % 3 :] + rest[: n % 3])) for n, (query, *rest) in enumerate(texts.SEARCHES)]
        return [*short, *((question, paragraphs[number]) for number, question in task_texts.QUESTIONS)]

    def item(self, make: Callable[..., TextItem], parts: tuple[str, ...], checkpoint: Checkpoint) -> Item:
        """Its passages are not ranked."""
        pair = make(*parts)
        return QuestionItem(pair.label, pair.ids, pair.second, pair.spans, passage=parts[1])


class Names(_Special):
    def builtin(self) -> Inputs:
        return [(text,) for text in task_texts.NAMED]


class Gaps(_Special):
    def builtin(self) -> Inputs:
        return [(text,) for text in texts.SENTENCES]

    def item(self, make: Callable[..., TextItem], parts: tuple[str, ...], checkpoint: Checkpoint) -> Item:
        """Either usual spelling is the model's own mask. A text with none loses its middle word."""
        mask = tokenizer_of(checkpoint).mask_token
        if mask not in (text := _MASK.sub(lambda _: mask, parts[0])):
            words = list(re.finditer(r"\w+", text) if re.search(r"\w\W+\w", text) else re.finditer(r"\S", text))
            text = text[: words[len(words) // 2].start()] + mask + text[words[len(words) // 2].end() :]
        return make(text)

    def notes(self, inputs: Inputs, checkpoint: Checkpoint) -> tuple[str, ...]:
        count = sum(not _MASK.search(text) and tokenizer_of(checkpoint).mask_token not in text for (text,) in inputs)
        return (f"{count} of your inputs have no mask, so their middle word is masked",) if count else ()

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        if (mask_id := tokenizer_of(checkpoint).mask_token_id) is None:
            raise GateError(f"The tokenizer in {checkpoint.folder} has no mask_token. Set one, or name another `task`.")
        return replace(super().read(checkpoint, model, pipeline, own), mask_id=mask_id)

    def miniature_tokenizer(self, shared: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        shared.add_special_tokens({"mask_token": "<mask>"})
        return shared
