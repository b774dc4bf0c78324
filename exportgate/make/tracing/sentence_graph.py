"""An encoder's graph with `sentence_embedding` beside its states."""

from dataclasses import replace
from typing import Any

import torch

from exportgate.make.tracing.to_onnx import Traceable
from exportgate.tasks.heads.sentence_modules import OUTPUT


class _Both(torch.nn.Module):
    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self._inputs, self._outputs = model, inputs, outputs

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        found = self.model(**dict(zip(self._inputs, tensors, strict=True)), return_dict=True)
        return tuple(found[name] for name in self._outputs)


def with_sentence_embedding(traceable: Traceable, model: Any) -> Traceable:
    outputs = [*traceable.outputs, OUTPUT]
    module, axes = _Both(model, list(traceable.example), outputs).eval(), {**traceable.axes, OUTPUT: {0: "batch_size"}}
    return replace(traceable, module=module, outputs=outputs, axes=axes)
