"""Text that goes straight to a decoder."""

import random
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.errors import GateError
from exportgate.core.private import name_input
from exportgate.inputs.files import read_texts
from exportgate.inputs.text_labels import right_answers
from exportgate.pipelines.facts import Samples, Tokens
from exportgate.pipelines.gold import RightTexts
from exportgate.pipelines.items import PromptItem
from exportgate.pipelines.pipeline import Pipeline
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Modality
from exportgate.tasks.tokenizing import refuse_unknown_ids, tokenizer_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A toy tokenizer reads all our text as one unknown token, on which most faults would not show. A real one makes at
# least this many different tokens of the passage.
_FEWEST_DISTINCT_TOKENS = 12
# Enough positions for a steady mean error.
_NATURAL_TOKENS = 512
# About what real tokenizers make of English.
_CHARACTERS_PER_TOKEN = 4


class Prompts(Modality):
    """Prompts for a causal language model."""

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        from exportgate.pipelines.calling import first_step

        given = read_texts(own)
        vocabulary = first_step(model).logits.shape[-1]
        reader = _PromptReader(checkpoint, vocabulary)
        if reader.tokenizer is None and given.inputs:
            raise GateError(f"{checkpoint.folder} has no tokenizer to read {own} with. Add one, or remove `inputs`.")
        own_items = tuple(reader.own_item(text, origin) for (text,), origin in given.with_origins)

        gold = tuple(reader.right_replies(right_answers(row)) for row in given.rows)

        openings = [reader.sample_ids(text) for text in (texts.GREETING, *texts.OPENINGS)]
        builtin = tuple(map(reader.item, [*openings, *reader.chat_prompts()]))
        multilingual = tuple(reader.item(reader.sample_ids(text)) for text in texts.MULTILINGUAL)
        passage = reader.sample_ids(texts.PASSAGE)
        notes = given.notes
        if not reader.reads_samples:
            notes += ("no tokenizer for our text, so random ids stand in for it",)
        return Samples(
            builtin=builtin,
            own=own_items,
            gold=gold,
            natural=(reader.item(passage[:_NATURAL_TOKENS]),),
            calibration=builtin + multilingual,
            multilingual=multilingual,
            passage=passage,
            vocabulary=vocabulary,
            notes=notes,
        )


class _PromptReader:
    """Turns text into prompts with a checkpoint's tokenizer, which may be a toy or absent."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._checkpoint = checkpoint
        self._vocabulary = vocabulary
        self.tokenizer = tokenizer_of(checkpoint)
        passage = [] if self.tokenizer is None else self.tokenizer(texts.PASSAGE)["input_ids"]
        self.reads_samples = len(set(passage)) >= _FEWEST_DISTINCT_TOKENS

    def item(self, ids: Tokens, origin: str = "") -> PromptItem:
        """Return a prompt that is labelled with what its tokens spell."""
        from exportgate.sources.pretrained import words

        return PromptItem(words(self._checkpoint, ids), own=bool(origin), origin=origin, opening=ids)

    def own_item(self, text: str, origin: str) -> PromptItem:
        """Return one of the user's prompts."""
        ids = self._tokenize(text, add_special_tokens=True)
        if not ids:
            raise GateError(f"The tokenizer makes nothing of {name_input(text, origin)}. Remove that line.")
        return self.item(ids, origin)

    def right_replies(self, answers: tuple[str, ...]) -> RightTexts | None:
        """Return the answers that are expected of a prompt, or None if there are none."""
        if not answers:
            return None
        return RightTexts(answers, max(len(self._tokenize(text, add_special_tokens=False)) for text in answers))

    def sample_ids(self, text: str, add_special_tokens: bool = True) -> Tokens:
        """Return the tokens of a built-in text, or random ids if the tokenizer cannot read it."""
        if self.reads_samples and (ids := self._tokenize(text, add_special_tokens)):
            return ids
        count = len(text) // _CHARACTERS_PER_TOKEN
        return tuple(random.Random(text).choices(range(self._vocabulary), k=count))

    def chat_prompts(self) -> list[Tokens]:
        """Return the built-in questions as the chat template puts them, if there is one."""
        if not self.tokenizer or not self.tokenizer.chat_template:
            return []
        prompts = []
        for question in texts.QUESTIONS:
            chat = [{"role": "user", "content": question}]
            text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            prompts.append(self.sample_ids(text, add_special_tokens=False))
        return prompts

    def _tokenize(self, text: str, add_special_tokens: bool) -> Tokens:
        ids = tuple(self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"])
        refuse_unknown_ids(max(ids, default=0), self._vocabulary)
        return ids
