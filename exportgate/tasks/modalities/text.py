"""Text for an encoder, alone or in pairs."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.core.private import private
from exportgate.inputs.files import Pairs, Texts, read_texts
from exportgate.pipelines.facts import BATCH, LENGTH, Samples
from exportgate.pipelines.items import TextItem, TextPairItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Modality

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Labels that are said of two texts, and labels that do not tell what a classifier is for.
OF_PAIRS = re.compile("entail|contradict|relevan|duplicate|equivalent|paraphrase", re.IGNORECASE)
_UNTELLING = re.compile(r"(label_)?\d+|yes|no|true|false", re.IGNORECASE)


class Text(Modality):
    inputs = ("input_ids", "attention_mask", "token_type_ids")

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        return {0: BATCH, 1: LENGTH}

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        item = item_maker(checkpoint, model, pipeline)
        # T5 has learnt its tasks under these prefixes, and says little without one.
        tasks = (getattr(model.config, "task_specific_params", None) or {}) if pipeline.decoder else {}
        prefix = next(
            (task["prefix"] for name, task in tasks.items() if "translation" in name and "prefix" in task), ""
        )

        classifies = not pipeline.stages[0].per_position
        labels = [str(label) for label in model.config.id2label.values()] if classifies else []
        for_pairs = len(labels) == 1 or any(map(OF_PAIRS.search, labels))
        use: Pairs = "never" if pipeline.decoder else "expected" if for_pairs else "possible"
        given = read_texts(own, use) if own else Texts([], [])
        inputs, notes, paired = given.with_origins, given.notes, any(len(parts) == 2 for parts in given.inputs)
        if paired and not classifies:
            # An embedder is served a query and a passage apart.
            first_seen: dict[tuple[str, ...], str] = {}
            for parts, origin in inputs:
                for text in parts:
                    first_seen.setdefault((text,), origin)
            inputs = list(first_seen.items())
            notes += ("the two texts of each pair are embedded apart",)
        elif for_pairs and own and not paired:
            notes += ("your inputs hold no pairs, so built-in ones are added",)
        ranks = classifies and (for_pairs or paired or (not own and all(map(_UNTELLING.fullmatch, labels))))
        builtin, multilingual = (
            tuple(item(prefix + text) for text in texts.SENTENCES),
            tuple(map(item, texts.MULTILINGUAL)),
        )
        pairs, passage = tuple(item(*texts.SENTENCES[start : start + 2]) for start in (0, 4, 8)), item(texts.PASSAGE)
        return Samples(
            builtin=builtin,
            own=tuple(item(*parts, origin=origin) for parts, origin in inputs),
            # A decoder has many positions for each input, and a classifier one.
            natural=builtin[: 12 if pipeline.decoder else None],
            calibration=(*multilingual, *pairs, passage.cut(96)),
            multilingual=multilingual,
            pairs=pairs,
            ranked=tuple(item(query, each) for query, *passages in texts.SEARCHES if ranks for each in passages),
            passage=passage.ids,
            vocabulary=model.get_input_embeddings().weight.shape[0],
            notes=notes,
        )

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        width = probe.longest + probe.extra
        ids, mask, types = (np.full((len(probe.items), width), value, np.int64) for value in (pad_id, 0, 0))
        for row, each in enumerate(probe.items):
            item = as_type(each, TextItem)
            start = width - len(item.ids) if probe.left else 0
            stop = start + len(item.ids)
            ids[row, start:stop], mask[row, start:stop] = item.ids, 1
            types[row, start + (item.second or len(item.ids)) : stop] = 1
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def item_maker(checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline) -> Callable[..., TextItem]:
    """It makes an item of one text, or of two."""
    from exportgate.pipelines.calling import encoder_inputs
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    size, segments = model.get_input_embeddings().weight.shape[0], "token_type_ids" in encoder_inputs(pipeline, model)

    def item(*parts: str, origin: str = "") -> TextItem:
        encoded = tokenizer(*parts, return_token_type_ids=True, return_special_tokens_mask=True)
        ids, types = tuple(encoded["input_ids"]), list(encoded["token_type_ids"])
        if not ids or max(ids) >= size:
            text = private(repr(parts[0][:60]), instead=origin or "an input")
            raise GateError(f"The tokenizer makes no ids of {text} that the model has. Save the two together.")
        label, second = " / ".join(parts), types.index(1) if segments and 1 in types else 0
        # Without token types, only the first text's length tells where the second lies.
        words = [place for place, added in enumerate(encoded["special_tokens_mask"]) if not added]
        count = len(tokenizer(parts[0], add_special_tokens=False)["input_ids"] if parts[1:] else words)
        spans = tuple((part[0], part[-1] + 1) for part in (words[:count], words[count:]) if part)
        if parts[1:]:
            return TextPairItem(label, ids, second, spans, query=parts[0], own=bool(origin), origin=origin)
        return TextItem(label, ids, second, spans, own=bool(origin), origin=origin)

    return item
