"""Text that goes straight to a decoder."""

import random
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.errors import GateError
from exportgate.core.private import name_input
from exportgate.inputs.files import Texts, read_texts
from exportgate.pipelines.facts import Samples, Tokens
from exportgate.pipelines.items import Item, PromptItem
from exportgate.pipelines.pipeline import Pipeline
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Modality

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FEWEST_DISTINCT, _NATURAL_TOKENS = 12, 512


class Prompts(Modality):
    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        from exportgate.pipelines.calling import first_step
        from exportgate.sources.pretrained import load_tokenizer, words

        given = read_texts(own) if own else Texts([], [])
        prompts, vocabulary = [text for (text,) in given.inputs], first_step(model).logits.shape[-1]
        tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
        if tokenizer is None and prompts:
            raise GateError(f"{checkpoint.folder} has no tokenizer to read {own} with. Add one, or remove `inputs`.")
        # A toy tokenizer reads all our text as one unknown token, on which most faults would not show.
        literate = tokenizer is not None and len(set(tokenizer(texts.PASSAGE)["input_ids"])) >= _FEWEST_DISTINCT

        def read(text: str, framed: bool = True) -> Tokens:
            ids = tuple(tokenizer(text, add_special_tokens=framed)["input_ids"])
            if max(ids, default=0) >= vocabulary:
                raise GateError(f"The tokenizer has more than the model's {vocabulary} tokens. Save the two together.")
            return ids

        def encode(text: str, framed: bool = True) -> Tokens:
            return (literate and read(text, framed)) or tuple(
                random.Random(text).choices(range(vocabulary), k=len(text) // 4)
            )

        def item(ids: Tokens, origin: str = "") -> Item:
            return PromptItem(words(checkpoint, ids), own=bool(origin), origin=origin, opening=ids)

        tokens = list(map(read, prompts))
        for prompt, origin, ids in zip(prompts, given.origins, tokens, strict=True):
            if not ids:
                raise GateError(f"The tokenizer makes nothing of {name_input(prompt, origin)}. Remove that line.")
        openings = [encode(text) for text in (texts.GREETING, *texts.OPENINGS)]
        for question in texts.QUESTIONS if tokenizer and tokenizer.chat_template else ():
            chat = [{"role": "user", "content": question}]
            openings.append(
                encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True), False)
            )
        builtin, multilingual = tuple(map(item, openings)), tuple(item(encode(text)) for text in texts.MULTILINGUAL)
        return Samples(
            builtin=builtin,
            own=tuple(map(item, tokens, given.origins)),
            natural=(item(encode(texts.PASSAGE)[:_NATURAL_TOKENS]),),
            calibration=builtin + multilingual,
            multilingual=multilingual,
            passage=encode(texts.PASSAGE),
            vocabulary=vocabulary,
            notes=given.notes + ("no tokenizer for our text, so random ids stand in for it",) * (not literate),
        )
