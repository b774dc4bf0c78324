"""What a decoder carries from step to step: pairs of ports, each with a rule for getting from one to the other."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT, is_cross, is_replaced
from exportgate.graphs.signature import Graph, Port
from exportgate.models.graph.ports import GraphPorts
from exportgate.pipelines.facts import Facts

# Inputs that tell a graph at which column of its cache to write.
WRITE_INDICES = ("cache_position", "write_indices")
# Keys and values are [batch, heads, past, width], with a column for each token along this axis.
_PAST_AXIS = 2


class UpdateRule(Enum):
    """How a step changes one tensor of a decoder's state."""

    # Keys and values that grow at their end. In a port of fixed size, the latest column is the last.
    APPEND = auto()
    # Convolution and recurrent state.
    REPLACE = auto()
    # Cross-attention's keys and values.
    FIXED = auto()
    # Keys and values in a buffer of full length, which fills from its first column.
    IN_PLACE = auto()


@dataclass(frozen=True)
class StateSlot:
    """One tensor of a decoder's state: an input, and the output that becomes that input at the next step."""

    rule: UpdateRule
    # Its sizes after the batch, as it is first fed.
    shape: tuple[int, ...]
    dtype: str

    @property
    def capacity(self) -> int:
        """How many tokens its port holds, or 0 if that is not fixed."""
        if self.rule in (UpdateRule.APPEND, UpdateRule.IN_PLACE):
            return self.shape[1]
        return 0

    def empty(self, batch: int) -> Array:
        """Return the input for a first step."""
        return np.zeros((batch, *self.shape), self.dtype)

    def next_input(self, held: Array, present: Array, past: int, fed: int, filler: int) -> Array:
        """Return the next call's input, after a call that was given `held` and returned `present`.

        That call came after `past` tokens and took `fed` more, of which the last `filler` only made up its length.
        """
        capacity = self.capacity
        if self.rule is UpdateRule.IN_PLACE:
            if present.shape[_PAST_AXIS] == capacity:
                return present
            # The graph returned only its new columns, so they are written into the buffer here.
            real = fed - filler
            parts = [held[:, :, :past], present[:, :, :real], held[:, :, past + real :]]
            return np.concatenate(parts, axis=_PAST_AXIS)

        # A graph with a port of fixed size may return only its new columns.
        if capacity and present.shape[_PAST_AXIS] == fed:
            present = np.concatenate([held, present], axis=_PAST_AXIS)
        without_filler = present[:, :, : present.shape[_PAST_AXIS] - filler]
        if capacity:
            return cut_or_pad(without_filler, capacity, _PAST_AXIS, keep_end=True)
        return np.ascontiguousarray(without_filler)

    def written_columns(self, held: Array, past: int) -> Array:
        """Return the state after `past` tokens, without the columns that no token has reached."""
        if not self.capacity:
            return held
        if self.rule is UpdateRule.IN_PLACE:
            return held[:, :, :past]
        return held[:, :, -past:]


def cut_or_pad(values: Array, size: int, axis: int, keep_end: bool) -> Array:
    """Return the values cut, or padded with zeros, to `size` along an axis. They stay at its start, or at its end."""
    missing = max(0, size - values.shape[axis])
    padding = [(0, 0)] * values.ndim
    if keep_end:
        padding[axis] = (missing, 0)
        kept = range(-size, 0)
    else:
        padding[axis] = (0, missing)
        kept = range(size)
    return np.pad(values, padding).take(kept, axis)


def first_carried_value(path: str, port: Port, facts: Facts) -> Array:
    """Return what an empty cache of transformers holds at a path: a sliding layer's window, and otherwise zeros."""
    value = 0
    if path.endswith("_sliding_window_tensor") and facts.decoder:
        value = min((size for size, kind in facts.decoder.boundaries if kind == "window"), default=0)
    return np.full([size or 0 for size in port.shape], value, port.dtype)


def next_carried_value(path: str, returned: Array, filler: int) -> Array:
    """Return what is fed back at a path of transformers' cache. Its count of tokens must leave out the filler."""
    if "cumulative_length" in path:
        return np.asarray(returned - filler, returned.dtype)
    return returned


def read_slots(ports: GraphPorts, graph: Graph, source_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, StateSlot]:
    """Return a graph's state slots, by our names for their inputs. A size that a port leaves free is the source's."""
    slots = {}
    for name in ports.pasts:
        their_name, port = ports.inputs[name]
        shape = _first_shape(port, source_shapes.get(name.removeprefix(PAST), ()))
        if not _can_be_fed(name, shape):
            raise GateError(
                f"Cannot drive {graph.files[0].name}: {their_name} is {port}. Export keys and values as [batch, heads, "
                "past, width], and other state with the batch first and every other size fixed."
            )
        slots[name] = StateSlot(_update_rule(name, ports, graph), shape, port.dtype)
    return slots


def _first_shape(port: Port, source_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a port's sizes after the batch at the first step. A size that neither side gives is 0."""
    sizes = port.shape[1:]
    if len(source_shape) != len(sizes):
        source_shape = (0,) * len(sizes)
    return tuple(size or source_size for size, source_size in zip(sizes, source_shape, strict=True))


def _can_be_fed(name: str, shape: tuple[int, ...]) -> bool:
    if is_replaced(name):
        return bool(shape) and all(shape)
    # Heads, past and width.
    return len(shape) == 3


def _update_rule(name: str, ports: GraphPorts, graph: Graph) -> UpdateRule:
    """Return how a step changes one input of the state, going by its name, its ports' sizes and the operators."""
    if is_cross(name):
        return UpdateRule.FIXED
    if is_replaced(name):
        return UpdateRule.REPLACE
    if not _fixed_columns(ports.inputs[name].port) or _attends_past_the_port(name, ports):
        return UpdateRule.APPEND
    takes_index = any(index in ports.inputs for index in WRITE_INDICES)
    scatters = any("Scatter" in operator for operator in graph.operators)
    return UpdateRule.IN_PLACE if takes_index or scatters else UpdateRule.APPEND


def _attends_past_the_port(name: str, ports: GraphPorts) -> bool:
    """Return whether new tokens are attended to after a fixed port's last column, and not written into the port.

    That shows in a mask or an output that is wider than the port.
    """
    present = ports.outputs[name.replace(PAST, PRESENT)].port
    if _fixed_columns(present) > _fixed_columns(ports.inputs[name].port):
        return True
    mask = ports.inputs.get("attention_mask")
    if mask is None or not mask.port.shape:
        return False
    # A sliding layer's port may be narrower than the mask, so the widest one counts.
    keys_and_values = [past for past in ports.pasts if not is_replaced(past) and not is_cross(past)]
    widest = max(_fixed_columns(ports.inputs[past].port) for past in keys_and_values)
    return (mask.port.shape[-1] or 0) > widest


def _fixed_columns(port: Port) -> int:
    """Return how many tokens a port of keys or values holds, or 0 if that is not fixed."""
    if len(port.shape) <= _PAST_AXIS:
        return 0
    return port.shape[_PAST_AXIS] or 0
