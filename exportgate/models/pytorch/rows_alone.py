"""PyTorch for a model with convolution or recurrent state: each row alone, unpadded, and from its first token.

transformers lets padding into such state, and some of its scans start afresh when a step has several tokens. Neither
is what the model means, so its cache is used only for timing.
"""

from collections.abc import Mapping

import numpy as np
import torch
from transformers import PreTrainedModel

from exportgate.core.arrays import Array
from exportgate.models.pytorch.eager import DerivedOutputs, EagerSession
from exportgate.pipelines.calling import Output, Tensors, cached_tensors, decode, first_step, replaces_state
from exportgate.pipelines.facts import DecoderFacts
from exportgate.pipelines.pipeline import Pipeline, decoder_only
from exportgate.runtimes.base import Session

# The inputs that hold only a step's own columns. The mask covers the earlier ones too.
_INPUTS_BY_STEP = ("input_ids", "position_ids")


def eager_session(
    pipeline: Pipeline,
    model: PreTrainedModel,
    taps: bool = False,
    derived: DerivedOutputs | None = None,
    decoder: DecoderFacts | None = None,
) -> EagerSession:
    """Return the kind of session that gives a model's right answers.

    A causal model is run once to find that out, unless the facts of its `decoder` are given.
    """
    if pipeline.encoder:
        return EagerSession(pipeline, model, taps, derived)
    is_recurrent = decoder.replaces_state if decoder else replaces_state(model, first_step(model))
    if is_recurrent:
        return RowsAlone(pipeline, model, taps, derived)
    return EagerSession(pipeline, model, taps, derived)


class RowsAlone(EagerSession):
    """A session that keeps no cache, but works through each row again at every step."""

    # Every column so far, by the name of its input. Each step replaces the whole mapping.
    _history: Tensors = {}  # noqa: RUF012

    def reset(self) -> None:
        """Forget the tokens so far."""
        self._history = {}

    def starts_afresh(self) -> bool:
        """Return True, since one step does as well as many."""
        return True

    def for_timing(self) -> Session:
        """Return a session that goes through the model's own cache."""
        # It shares the hooks that the model has already.
        return _WithoutMask(decoder_only(), self._model)

    @torch.no_grad()
    def state(self) -> Mapping[str, Array]:
        """Return the cache after a lone row that ends in a token. For any other batch its columns would not line up."""
        mask = self._history["attention_mask"]
        if len(mask) != 1 or not mask[0, -1]:
            return {}
        cache = self.run_row(0, 1, use_cache=True).cache
        return {name: tensor.numpy(force=True) for name, tensor in cached_tensors(cache).items()}

    def columns(self, row: int) -> list[int]:
        """Return the columns that hold a row's tokens. A row that is all padding has its first."""
        return self._history["attention_mask"][row].nonzero()[:, 0].tolist() or [0]

    def run_row(self, row: int, last: int, use_cache: bool = False) -> Output:
        """Run one row from its first token. The output has the logits of at least its `last` tokens."""
        columns = self.columns(row)
        feeds = {name: self._history[name][..., row : row + 1, columns] for name in _INPUTS_BY_STEP}
        feeds["attention_mask"] = torch.ones_like(feeds["input_ids"])
        feeds["logits_to_keep"] = torch.arange(len(columns) - last, len(columns))
        return decode(self._model, feeds, None, use_cache, hidden=True)

    def _step(self, inputs: Tensors, beams: torch.Tensor) -> Output:
        self._extend_history(inputs, beams)
        mask = inputs["attention_mask"]
        is_new_token = mask[:, -inputs["input_ids"].shape[1] :].bool()
        logits = _PaddedBatch(is_new_token)
        hidden_states = _PaddedBatch(is_new_token)
        modules = _PaddedBatch(is_new_token)

        # A step that is all padding still needs outputs of the right width.
        rows = is_new_token.any(1).nonzero()[:, 0].tolist() or [0]
        for row in rows:
            output = self.run_row(row, max(1, int(is_new_token[row].sum())))
            length = int(mask[row].sum())
            logits.put("logits", row, output.logits[0])
            for layer, states in enumerate(output.hidden_states):
                if states.shape[:2] == (1, length):
                    hidden_states.put(str(layer), row, states[0])
            for module, value in self._module_outputs.items():
                if value.shape[:2] == (1, length) or value.shape[:-1] == (length,):
                    modules.put(module, row, torch.as_tensor(np.reshape(value, (length, -1))))

        self._module_outputs.clear()
        self._module_outputs.update({name: value.numpy(force=True) for name, value in modules.tensors.items()})
        return Output(logits.tensors["logits"], None, tuple(hidden_states.tensors.values()))

    def _extend_history(self, inputs: Tensors, beams: torch.Tensor) -> None:
        history = {"attention_mask": inputs["attention_mask"]}
        for name in _INPUTS_BY_STEP:
            history[name] = inputs[name]
            if self._history:
                history[name] = torch.cat([self._history[name][..., beams, :], inputs[name]], -1)
        self._history = history


class _PaddedBatch:
    """Gathers the outputs of single rows into tensors [batch, a step's length, ...], with zeros under the padding."""

    def __init__(self, is_token: torch.Tensor) -> None:
        self._is_token = is_token
        self.tensors: dict[str, torch.Tensor] = {}

    def put(self, name: str, row: int, values: torch.Tensor) -> None:
        """Put the last of a row's values in the places of its tokens."""
        if name not in self.tensors:
            self.tensors[name] = values.new_zeros(*self._is_token.shape, *values.shape[1:])
        places = self._is_token[row]
        self.tensors[name][row, places] = values[len(values) - int(places.sum()) :]


class _WithoutMask(EagerSession):
    """A session for unpadded rows. Mamba would stretch a step to the length of a mask that covers the past."""

    def _step(self, inputs: Tensors, beams: torch.Tensor) -> Output:
        return super()._step({name: value for name, value in inputs.items() if name != "attention_mask"}, beams)
