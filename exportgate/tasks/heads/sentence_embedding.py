"""A text's embedding as sentence-transformers makes it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.tasks.base import Behaviour
from exportgate.tasks.heads.embedding import Embedding
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class SentenceEmbedding(Embedding):
    def completed(self, model: "PreTrainedModel", folder: Path) -> "PreTrainedModel":
        from exportgate.tasks.heads.sentence_layers import Sentence, load_layer

        if (modules := SentenceModules.read(folder)).stated:
            layers = {path.replace(".", "_"): load_layer(folder / path, kind) for path, kind in modules.later}
            model.sentence = Sentence(modules.poolings, modules.skipped, layers, modules.truncate_dim).eval()
            model.register_forward_hook(_add_output, with_kwargs=True)
        return model

    def derived_outputs(self, folder: Path) -> Mapping[str, Callable[[Array, Array], Array]]:
        modules = SentenceModules.read(folder)
        return {OUTPUT: modules.embed, **{f"{OUTPUT}: {how}": other.embed for how, other in modules.near_misses()}}

    def embedder(self, folder: Path) -> Callable[[Answer], Array]:
        """An artifact that gives only states is served with the source's modules after it."""
        modules = SentenceModules.read(folder)
        return lambda answer: answer.sketch[0] if answer.output == OUTPUT else modules.vector(answer.sketch)

    def behaviour(self, folder: Path) -> Behaviour | None:
        from exportgate.tasks.heads.sentence_layers import load_layer

        if not (modules := SentenceModules.read(folder)).stated:
            return None
        layers = [load_layer(folder / path, kind) for path, kind in modules.later]
        weights = [weight.detach().numpy().ravel() for layer in layers for weight in layer.parameters()]
        after = {
            "the modules after the pooling": [" ".join(repr(layer).split()) for layer in layers],
            "the weights of those modules": np.concatenate([np.zeros(0), *weights]),
        }
        # Without modules.json, the library would not look for them.
        after = after if (folder / "modules.json").is_file() else dict.fromkeys(after, ...)
        return {"the pooling": " and ".join(modules.poolings), "include_prompt": modules.include_prompt, **after}


def _add_output(model: Any, arguments: object, given: Mapping[str, Any], output: Any) -> None:
    states = output["last_hidden_state"]
    mask = given["attention_mask"] if "attention_mask" in given else states.new_ones(states.shape[:2]).long()
    output[OUTPUT] = model.sentence(states, mask)
