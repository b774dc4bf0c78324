"""Text as sentence-transformers' `encode` feeds it: after the default prompt, and cut to `max_seq_length`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import Item, TextItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import longest_input
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules, settings_of
from exportgate.tasks.modalities.text import Text

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Sentences(Text):
    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        from exportgate.sources.pretrained import load_tokenizer

        samples, modules = super().read(checkpoint, model, pipeline, own), SentenceModules.read(checkpoint.folder)
        if not modules.stated:
            return samples
        tokenizer, settings = (
            load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code),
            settings_of(checkpoint.folder),
        )
        limits = settings.get("max_seq_length") or tokenizer.model_max_length, longest_input(checkpoint.folder)
        limit = min(size for size in (*limits, 2**31) if size and size > 0)

        def ids(item: Item, most: int) -> tuple[int, ...]:
            text = (modules.prompt + item.label).lower() if modules.lower_case else modules.prompt + item.label
            return tuple(tokenizer(text, truncation=True, max_length=most)["input_ids"])

        def served(items: tuple[Item, ...]) -> tuple[Item, ...]:
            return tuple(replace(as_type(item, TextItem), ids=ids(item, limit), spans=()) for item in items)

        cut, notes = sum(len(ids(item, limit + 1)) > limit for item in samples.own), list(samples.notes)
        notes += [f"{cut} of your inputs cut to max_seq_length = {limit}"] * bool(cut)
        notes += [f"each text follows the prompt {modules.prompt!r}"] * bool(modules.prompt)
        if not modules.include_prompt and set((settings.get("prompts") or {}).values()) - {modules.prompt, ""}:
            notes.append(f"include_prompt is false, so after another prompt {OUTPUT} is not the library's")
        if "message" in (settings.get("modality_config") or ()):
            notes.append("texts are fed without the chat template that the library puts around them")
        groups = {name: served(getattr(samples, name)) for name in ("builtin", "own", "natural", "multilingual")}
        return replace(samples, notes=tuple(notes), **groups)  # type: ignore[arg-type]
