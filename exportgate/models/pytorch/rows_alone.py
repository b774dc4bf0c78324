"""PyTorch for a model with convolution or recurrent state: each row alone, unpadded, and from its first token.

transformers lets padding into such state, and some of its scans start afresh when a step has several tokens. Neither
is what the model means, so its cache is used only for timing.
"""

from collections.abc import Mapping

import numpy as np
import torch
from transformers import PreTrainedModel

from exportgate.core.arrays import Array
from exportgate.models.pytorch.eager import Derived, EagerSession
from exportgate.pipelines.calling import Output, cached_tensors, decode, replaces_state
from exportgate.pipelines.pipeline import Pipeline, decoder_only
from exportgate.runtimes.base import Session


def eager_session(
    pipeline: Pipeline, model: PreTrainedModel, taps: bool = False, derived: Derived | None = None
) -> EagerSession:
    alone = not pipeline.encoder and replaces_state(model)
    return (RowsAlone if alone else EagerSession)(pipeline, model, taps, derived)


class _Unpadded(EagerSession):
    """Through the model's own cache. Mamba would stretch a step to the length of a mask that covers the past."""

    def _step(self, given: Mapping[str, torch.Tensor], beams: torch.Tensor) -> Output:
        return super()._step({name: value for name, value in given.items() if name != "attention_mask"}, beams)


class RowsAlone(EagerSession):
    # Every column so far, by the name of its input.
    _history: Mapping[str, torch.Tensor] = {}

    def reset(self) -> None:
        self._history = {}

    def starts_afresh(self) -> bool:
        return True

    def for_timing(self) -> Session:
        # It shares the hooks that the model has already.
        return _Unpadded(decoder_only(), self._model)

    @torch.no_grad()
    def state(self) -> Mapping[str, Array]:
        """Only for one row that ends in a token, since the columns of others would not line up."""
        mask = self._history["attention_mask"]
        cache = self.alone(0, 1, use_cache=True).cache if len(mask) == 1 and mask[0, -1] else None
        return {name: tensor.numpy() for name, tensor in cached_tensors(cache).items()}

    def _step(self, given: Mapping[str, torch.Tensor], beams: torch.Tensor) -> Output:
        self._history = {
            name: torch.cat([self._history[name][..., beams, :], given[name]], -1) if self._history else given[name]
            for name in ("input_ids", "position_ids")
        } | {"attention_mask": given["attention_mask"]}
        new = given["attention_mask"][:, -given["input_ids"].shape[1] :].bool()
        found: dict[str | int, torch.Tensor] = {}

        def place(name: str | int, row: int, values: torch.Tensor) -> None:
            if name not in found:
                found[name] = values.new_zeros(*new.shape, *values.shape[1:])
            found[name][row, new[row]] = values[len(values) - int(new[row].sum()) :]

        # A step that is all padding still needs outputs of the right width.
        for row in new.any(1).nonzero()[:, 0].tolist() or [0]:
            output = self.alone(row, max(1, int(new[row].sum())), False)
            length = int(given["attention_mask"][row].sum())
            place("logits", row, output.logits[0])
            for layer, states in enumerate(output.hidden_states):
                if states.shape[:2] == (1, length):
                    place(layer, row, states[0])
            for module, value in self._tapped.items():
                if value.shape[:2] == (1, length) or value.shape[:-1] == (length,):
                    place(module, row, torch.from_numpy(np.reshape(value, (length, -1))))
        logits, hidden = found.pop("logits"), tuple(value for name, value in found.items() if isinstance(name, int))
        self._tapped.clear()
        self._tapped |= {name: value.numpy() for name, value in found.items() if isinstance(name, str)}
        return Output(logits, None, hidden)

    def columns(self, row: int) -> list[int]:
        """Those that hold its tokens; or else the first."""
        return self._history["attention_mask"][row].nonzero()[:, 0].tolist() or [0]

    def alone(self, row: int, last: int, use_cache: bool) -> Output:
        """With the logits of at least its `last` tokens."""
        columns = self.columns(row)
        feeds = {name: self._history[name][..., row : row + 1, columns] for name in ("input_ids", "position_ids")}
        feeds["attention_mask"] = torch.ones_like(feeds["input_ids"])
        feeds["logits_to_keep"] = torch.arange(len(columns) - last, len(columns))
        return decode(self._model, feeds, None, use_cache, hidden=True)
