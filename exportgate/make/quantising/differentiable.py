"""Runs the source in PyTorch, from an input to its last outputs in one call that gradients can pass through."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from exportgate.core.errors import GateError
from exportgate.make.patches import experts
from exportgate.make.quantising.matrix_uses import MatrixFinder
from exportgate.models.pytorch.loading import load_model
from exportgate.models.source import SourceModel
from exportgate.pipelines import calling
from exportgate.pipelines.image_tokens import grid_offsets
from exportgate.pipelines.items import Item, ids_of
from exportgate.pipelines.module_calling import ModuleCaller
from exportgate.pipelines.module_facts import ModuleFacts
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD
from exportgate.pipelines.vision_calling import VisionEncoder
from exportgate.tasks.heads.sentence_modules import OUTPUT as SENTENCE_EMBEDDING

# How the names of a module's outputs begin. Their loss is their mean squared error.
STANDARDISED = "standardised"


class DifferentiableModel:
    """The source, loaded for calibration."""

    def __init__(self, source: SourceModel) -> None:
        self._source = source
        self._pipeline = source.task.pipeline
        # Gradients and Hessians need the memory that a streamed model would otherwise fill with its first layers.
        checkpoint = replace(source.checkpoint, spill_all=True)
        self._model = load_model(source.task, checkpoint, whole=True).requires_grad_(False)
        self.matrices = MatrixFinder(self._model)
        # With this patch each expert is one product, as it is in the graph.
        experts.patch(self._model)
        self._vision_encoder = VisionEncoder(self._model) if source.facts.vision else None
        encodes_media = source.facts.encoder is not None and not ids_of(source.facts.samples.builtin[0])
        if self._vision_encoder or encodes_media:
            # For its gradient, eager attention keeps the scores of all pairs of patches, which are gigabytes.
            with suppress(ValueError, AttributeError):
                self._model.set_attn_implementation("sdpa")

    def outputs(self, item: Item) -> dict[str, Tensor]:
        """Return the outputs that the task is scored on, for one input."""
        if self._source.facts.module:
            return self._module_outputs(item, self._source.facts.module)
        if self._pipeline.has_vision:
            return self._vision_language_outputs(item)
        if self._pipeline.encoder and self._pipeline.decoder:
            return self._encoder_decoder_outputs(item)
        if self._pipeline.encoder:
            return self._encoder_outputs(item)
        return {"logits": self._logits(_causal_feeds(item))}

    def _module_outputs(self, item: Item, facts: ModuleFacts) -> dict[str, Tensor]:
        """Return each float output of a user's module as one row, in units of its spread."""
        returned = ModuleCaller(self._model, facts.inputs)(self._model, self._process(item))
        outputs = {}
        for number, (name, scale) in enumerate(facts.scales.items()):
            values = returned[name].reshape(1, -1)
            if scale.masked_below is not None:
                values = values.masked_fill(values < scale.masked_below, 0)
            _, spreads = scale.by_value(values.shape[1])
            outputs[f"{STANDARDISED} {number}"] = (values / torch.from_numpy(spreads)).float()
        if not outputs:
            raise GateError("calibration needs a float output, and the module has none. Set calibrate = false.")
        return outputs

    def _encoder_outputs(self, item: Item) -> dict[str, Tensor]:
        stage = self._pipeline.stages[0]
        encoded = self._encode(item)
        names = [name for name in (stage.output, *stage.beside, *stage.optional) if encoded.get(name) is not None]
        if stage.output == "last_hidden_state":
            return {"vector": _embedding_vector(encoded, names)}
        return {name: encoded[name] for name in names}

    def _encoder_decoder_outputs(self, item: Item) -> dict[str, Tensor]:
        states = self._encode(item)[self._pipeline.stages[0].output]
        return {"logits": self._logits({"input_ids": _decoder_ids(item), "encoder_hidden_states": states})}

    def _vision_language_outputs(self, item: Item) -> dict[str, Tensor]:
        vision = self._source.facts.vision
        assert vision
        assert self._vision_encoder
        # An image in a prompt is a token below PAD.
        image_tokens = dict.fromkeys(token for token in item.opening if token < PAD)
        features = {}
        for token in image_tokens:
            processed = self._process(vision.image(token).item)
            features[token] = self._vision_encoder.see(token, {name: processed[name] for name in vision.inputs})

        feeds = _causal_feeds(item)
        ids = feeds["input_ids"]
        if vision.on_grid:
            feeds["position_ids"] = feeds["position_ids"] + torch.from_numpy(grid_offsets(ids.numpy(), vision))
        # Inputs run side by side (`lockstep.py`), so another may have encoded the same image meanwhile, and replaced
        # these features by its own.
        self._vision_encoder._seen.update(features)
        logits = self._logits(feeds)
        if image_tokens:
            logits = logits[ids > PAD]
        return {"logits": logits}

    def _encode(self, item: Item) -> calling.Tensors:
        processed = self._process(item)
        unmade = self._source.facts.samples.unmade
        names = [name for name in calling.encoder_inputs(self._pipeline, self._model) if name not in unmade]
        return calling.encode_all(self._pipeline, self._model, {name: processed[name] for name in names})

    def _logits(self, feeds: calling.Tensors) -> Tensor:
        return calling.decode(self._model, feeds, None, use_cache=False).logits

    def _process(self, item: Item) -> dict[str, Tensor]:
        """Return what the model's tokenizer or processor makes of one input."""
        arrays = self._source.feeds(Probe("", (item,)))
        return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}


def _decoder_ids(item: Item) -> Tensor:
    return torch.tensor([item.opening + item.reply], dtype=torch.int64)


def _causal_feeds(item: Item) -> dict[str, Tensor]:
    ids = _decoder_ids(item)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(ids.shape[1])[None]}


def _embedding_vector(encoded: calling.Tensors, names: list[str]) -> Tensor:
    """Return one vector for an embedder's input: its pooled output if it has one, or else one made of its states."""
    pooled = encoded.get(SENTENCE_EMBEDDING if SENTENCE_EMBEDDING in encoded else names[-1])
    if pooled is not None and pooled.dim() == 2:
        return pooled
    states = encoded[names[0]]
    if states.dim() == 3:
        return states.mean(1)
    return states.flatten(1)
