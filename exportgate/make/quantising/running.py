"""The source in PyTorch, from an input to its last outputs in one call that gradients can pass through."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from exportgate.make.patches import experts
from exportgate.make.quantising.products import Weights
from exportgate.models.pytorch.loading import load_model
from exportgate.models.source import SourceModel
from exportgate.pipelines import calling
from exportgate.pipelines.image_tokens import grid_offsets
from exportgate.pipelines.items import Item, ids_of
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD
from exportgate.pipelines.vision_calling import VisionEncoder
from exportgate.tasks.heads.sentence_modules import OUTPUT


class Running:
    def __init__(self, source: SourceModel) -> None:
        self._source, self._pipeline = source, source.task.pipeline
        self.model = load_model(source.task, source.checkpoint, whole=True).requires_grad_(False)
        self.weights = Weights(self.model)
        # In this form each expert is one product, as it is in the graph.
        experts.patch(self.model)
        self._vision_encoder = VisionEncoder(self.model) if source.facts.vision else None
        if self._vision_encoder or (self._pipeline.encoder and not ids_of(source.facts.samples.builtin[0])):
            # For its gradient, eager attention keeps the scores of all pairs of patches, which are gigabytes.
            with suppress(ValueError, AttributeError):
                self.model.set_attn_implementation("sdpa")

    def outputs(self, item: Item) -> dict[str, Tensor]:
        """Those that the task is scored on."""
        ids = torch.tensor([item.opening + item.reply], dtype=torch.int64)
        if stage := self._pipeline.encoder:
            made, unmade = self._feeds(item), self._source.facts.samples.unmade
            given = {
                name: made[name] for name in calling.encoder_inputs(self._pipeline, self.model) if name not in unmade
            }
            found = calling.encode_all(self._pipeline, self.model, given)
            if not self._pipeline.decoder:
                names = [name for name in (stage.output, *stage.beside, *stage.optional) if found.get(name) is not None]
                return _embedding(found, names) if stage.output == "last_hidden_state" else {n: found[n] for n in names}
            feeds = {"encoder_hidden_states": found[stage.output]}
        else:
            feeds = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(ids.shape[1])[None]}
        seen = []
        if self._vision_encoder and (vision := self._source.facts.vision):
            for token in dict.fromkeys(id for id in item.opening if id < PAD):
                made = self._feeds(vision.image(token).item)
                seen.append((token, self._vision_encoder.see(token, {name: made[name] for name in vision.inputs})))
            if vision.on_grid:
                feeds["position_ids"] = feeds["position_ids"] + torch.from_numpy(grid_offsets(ids.numpy(), vision))
            # Another input may have shown the same image meanwhile.
            self._vision_encoder._seen.update(seen)
        logits = calling.decode(self.model, {"input_ids": ids, **feeds}, None, use_cache=False).logits
        return {"logits": logits[ids > PAD] if seen else logits}

    def _feeds(self, item: Item) -> dict[str, Tensor]:
        source = self._source
        made = source.task.modality.feeds(Probe("", (item,)), source.checkpoint, source.inputs, source.facts.pad_id)
        return {name: torch.from_numpy(np.ascontiguousarray(value)) for name, value in made.items()}


def _embedding(found: calling.Tensors, names: list[str]) -> dict[str, Tensor]:
    if (pooled := found.get(OUTPUT if OUTPUT in found else names[-1])) is not None and pooled.dim() == 2:
        return {"vector": pooled}
    states = found[names[0]]
    return {"vector": states.mean(1) if states.dim() == 3 else states.flatten(1)}


def nudged(outputs: dict[str, Tensor], chance: torch.Generator) -> tuple[Tensor, int]:
    """A random sum of the outputs, and how many answers they are.

    When the outputs change a little, half the square of the sum's change is on average the loss: the KL divergence of
    logits, and one minus the cosine of a vector. So the squares of its gradients are the Fisher information.
    """
    total, counts = torch.zeros(()), []
    for name, values in outputs.items():
        values = values if values.shape[-1] > 1 else torch.nn.functional.pad(values, (1, 0))
        fixed, signs = values.detach(), torch.empty(values.shape).bernoulli_(generator=chance).mul_(2).sub_(1)
        if "logits" in name:
            chances = fixed.softmax(-1)
            signs *= chances.sqrt()
            signs -= chances * signs.sum(-1, keepdim=True)
        else:
            signs /= fixed.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        total = total + torch.dot(values.flatten(), signs.flatten())
        counts.append(values.numel() // values.shape[-1])
    return total, counts[0]
