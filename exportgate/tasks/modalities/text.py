"""Text for an encoder, alone or in pairs."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.pipelines.facts import Item, Samples
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import texts
from exportgate.tasks.base import Modality
from exportgate.tasks.user_files import read_prompts

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Text(Modality):
    inputs = ("input_ids", "attention_mask", "token_type_ids")

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        from exportgate.pipelines.calling import encoder_inputs
        from exportgate.sources.loading import load_tokenizer

        tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
        size, segments = (
            model.get_input_embeddings().weight.shape[0],
            "token_type_ids" in encoder_inputs(pipeline, model),
        )
        # T5 has learnt its tasks under these prefixes, and says little without one.
        tasks = (getattr(model.config, "task_specific_params", None) or {}) if pipeline.decoder else {}
        prefix = next(
            (task["prefix"] for name, task in tasks.items() if "translation" in name and "prefix" in task), ""
        )

        def item(*parts: str, own: bool = False) -> Item:
            encoded = tokenizer(*parts, return_token_type_ids=True)
            ids, types = tuple(encoded["input_ids"]), list(encoded["token_type_ids"])
            if not ids or max(ids) >= size:
                raise GateError(
                    f"The tokenizer makes no ids of {parts[0][:60]!r} that the model has. Save the two together."
                )
            return Item(" / ".join(parts), ids, types.index(1) if segments and 1 in types else 0, own=own)

        builtin, scripts = tuple(item(prefix + text) for text in texts.SENTENCES), tuple(map(item, texts.SCRIPTS))
        pairs, passage = tuple(item(*texts.SENTENCES[start : start + 2]) for start in (0, 4, 8)), item(texts.PASSAGE)
        return Samples(
            builtin=builtin,
            own=tuple(item(text, own=True) for text in (read_prompts(own) if own else ())),
            # A decoder has many positions for each input, and a classifier one.
            natural=builtin[: 12 if pipeline.decoder else None],
            calibration=(*scripts, *pairs, passage.cut(96)),
            scripts=scripts,
            pairs=pairs,
            passage=passage.ids,
            vocabulary=size,
        )

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        width = probe.longest + probe.extra
        ids, mask, types = (np.full((len(probe.items), width), value, np.int64) for value in (pad_id, 0, 0))
        for row, item in enumerate(probe.items):
            start = width - len(item.ids) if probe.left else 0
            stop = start + len(item.ids)
            ids[row, start:stop], mask[row, start:stop] = item.ids, 1
            types[row, start + (item.second or len(item.ids)) : stop] = 1
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
