"""A text's embedding as sentence-transformers makes it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from exportgate.audit.settings.behaviour import NOT_COMPARED
from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.pipelines.facts import Facts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Behaviour
from exportgate.tasks.graders.base import Grader
from exportgate.tasks.graders.ranking import SearchGrader
from exportgate.tasks.heads.embedding import Embedding
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class SentenceEmbedding(Embedding):
    """The vector that the checkpoint's pooling and later modules make of a text's states, or else their mean."""

    label_budgets = ("min_ndcg", "max_score_drop", "max_changed")

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader:
        return SearchGrader(facts, self.pooler(checkpoint.folder))

    def completed(self, model: "PreTrainedModel", folder: Path) -> "PreTrainedModel":
        from exportgate.tasks.heads.sentence_layers import Sentence, load_layer

        modules = SentenceModules.read(folder)
        if modules.stated:
            # PyTorch allows no dot in a module's name.
            layers = {path.replace(".", "_"): load_layer(folder / path, kind) for path, kind in modules.later}
            model.sentence = Sentence(modules.poolings, modules.skipped, layers, modules.truncate_dim).eval()
            model.register_forward_hook(_add_sentence_embedding, with_kwargs=True)
        return model

    def derived_outputs(self, folder: Path) -> Mapping[str, Callable[[Array, Array], Array]]:
        modules = SentenceModules.read(folder)
        outputs = {OUTPUT: modules.embed}
        for description, mistaken in modules.near_misses():
            outputs[f"{OUTPUT}: {description}"] = mistaken.embed
        return outputs

    def pooler(self, folder: Path) -> Callable[[Answer], Array]:
        modules = SentenceModules.read(folder)

        def pool(answer: Answer) -> Array:
            # An artifact that gives only states is served with the source's modules after it.
            vector: Array = answer.sketch[0] if answer.output == OUTPUT else modules.vector(answer.sketch)
            return vector

        return pool

    def behaviour(self, folder: Path) -> Behaviour | None:
        from exportgate.tasks.heads.sentence_layers import load_layer

        modules = SentenceModules.read(folder)
        if not modules.stated:
            return None
        layers = [load_layer(folder / path, kind) for path, kind in modules.later]
        weights = [weight.detach().numpy().ravel() for layer in layers for weight in layer.parameters()]
        later: dict[str, object] = {
            "the modules after the pooling": [" ".join(repr(layer).split()) for layer in layers],
            "the weights of those modules": np.concatenate([np.zeros(0), *weights]),
        }
        if not (folder / "modules.json").is_file():
            # The library would not look for them, so they are not compared.
            later = dict.fromkeys(later, NOT_COMPARED)
        return {"the pooling": " and ".join(modules.poolings), "include_prompt": modules.include_prompt, **later}


def _add_sentence_embedding(model: Any, arguments: object, keywords: Mapping[str, Any], output: Any) -> None:
    """Add `sentence_embedding` to the model's output. This is a forward hook."""
    states = output["last_hidden_state"]
    mask = keywords["attention_mask"] if "attention_mask" in keywords else states.new_ones(states.shape[:2]).long()
    output[OUTPUT] = model.sentence(states, mask)
