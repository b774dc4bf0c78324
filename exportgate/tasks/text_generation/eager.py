"""A PyTorch model behind the interface of a stateful graph."""

from collections.abc import Mapping
from typing import Any

import torch

from exportgate.core.arrays import Array
from exportgate.graphs.signature import Graph, Port
from exportgate.runtimes.base import Session
from exportgate.tasks.eager import EagerSession
from exportgate.tasks.text_generation.calling import Output, call, first_call


def as_graph(model: Any, taps: bool) -> tuple[Graph, Session]:
    first = first_call(model)
    ids, floats = Port("int64", (None, None)), Port("float32", (None, None, None))
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", 0) if _has_config(model) else 0
    others = ["token_logprobs", "full_hidden", *(f"hidden.{layer}" for layer in range(-depth - 1, depth + 1))]
    graph = Graph(
        inputs={"input_ids": ids, "attention_mask": ids, "position_ids": ids, "beam_idx": Port("int64", (None,))},
        outputs={"logits": Port("float32", (None, None, first.logits.shape[-1])), **dict.fromkeys(others, floats)},
        files=(),
        stateful=first.cache is not None,
    )
    return graph, _CausalSession(model, taps)


def _has_config(model: Any) -> bool:
    return hasattr(getattr(model, "config", None), "get_text_config")


class _Outputs(dict[str, Any]):
    """Makes the costly outputs only when they are asked for."""

    def __init__(self, ids: torch.Tensor, output: Output) -> None:
        super().__init__(logits=output.logits.numpy())
        self._ids, self._output = ids, output

    def __missing__(self, name: str) -> Array:
        if name == "token_logprobs":
            return self._output.logits[:, :-1].log_softmax(-1).gather(-1, self._ids[:, 1:, None])[..., 0].numpy()
        hidden: Array = self._output.hidden_states[-1 if name == "full_hidden" else int(name.partition(".")[2])].numpy()
        return hidden


class _CausalSession(EagerSession):
    @torch.no_grad()
    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        tensors = {name: torch.from_numpy(value) for name, value in feeds.items()}
        ids, beams = tensors.pop("input_ids"), tensors.pop("beam_idx")
        self._follow(beams)
        self._tapped.clear()
        output = call(self._model, ids, self._cache, use_cache=True, output_hidden_states=True, **tensors)
        self._cache = output.cache
        outputs = _Outputs(ids, output)
        outputs.update(self._tapped)
        return outputs
