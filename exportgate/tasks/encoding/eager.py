"""A PyTorch model behind the interface of one stateful graph, which is both its encoder and its decoder."""

from collections.abc import Mapping
from typing import Any

import torch

from exportgate.graphs.signature import Graph, Port
from exportgate.runtimes.base import Session
from exportgate.tasks.eager import EagerSession
from exportgate.tasks.encoding.calling import decode, encode, encoder_inputs
from exportgate.tasks.encoding.kinds import Kind
from exportgate.tasks.encoding.wiring import SOURCE


def as_graph(kind: Kind, model: Any, taps: bool) -> tuple[Graph, Session]:
    ids, floats = Port("int64", (None, None)), Port("float32", ())
    inputs = dict.fromkeys(encoder_inputs(kind, model), ids if kind.reads == "text" else floats)
    if kind.head == "decoder":
        inputs = {SOURCE + name: port for name, port in inputs.items()}
        inputs |= {"input_ids": ids, "encoder_hidden_states": floats, "beam_idx": Port("int64", (None,))}
        inputs |= {"encoder_attention_mask": ids} if kind.reads == "text" else {}
    outputs = dict.fromkeys([kind.output, *["logits"] * (kind.head == "decoder")], floats)
    return Graph(inputs, outputs, files=(), stateful=kind.head == "decoder"), _EncodingSession(kind, model, taps)


class _EncodingSession(EagerSession):
    def __init__(self, kind: Kind, model: Any, taps: bool) -> None:
        super().__init__(model, taps)
        self._kind = kind

    @torch.no_grad()
    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        given = {name.removeprefix(SOURCE): torch.from_numpy(value) for name, value in feeds.items()}
        self._tapped.clear()
        if (beams := given.get("beam_idx")) is None:
            return {self._kind.output: encode(self._kind, self._model, given).numpy(), **self._tapped}
        self._follow(beams)
        states, mask = given["encoder_hidden_states"], given.get("encoder_attention_mask")
        output = decode(self._model, given["input_ids"], states, mask, self._cache, True)
        self._cache = output.cache
        return {"logits": output.logits.numpy(), **self._tapped}
