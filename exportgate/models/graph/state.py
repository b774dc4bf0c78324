"""What a decoder carries from step to step: pairs of ports, each with a rule for getting from one to the other."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT, is_cross, is_replaced
from exportgate.graphs.signature import Graph
from exportgate.models.graph.ports import GraphPorts

# Inputs that tell a graph at which column of its cache to write.
WRITE_INDICES = ("cache_position", "write_indices")


class Rule(Enum):
    # Keys and values [batch, heads, past, width]. In a port of fixed size, the latest column is the last.
    APPEND = auto()
    # Convolution and recurrent state.
    REPLACE = auto()
    # Cross-attention's keys and values.
    FIXED = auto()
    # Keys and values in a buffer of full length, which fills from its first column.
    IN_PLACE = auto()


@dataclass(frozen=True)
class StateSlot:
    rule: Rule
    # Its sizes after the batch, as it is first fed.
    shape: tuple[int, ...]
    dtype: str

    @property
    def capacity(self) -> int:
        """How many tokens its port holds; 0 if that is not fixed."""
        return self.shape[1] if self.rule in (Rule.APPEND, Rule.IN_PLACE) else 0

    def empty(self, batch: int) -> Array:
        return np.zeros((batch, *self.shape), self.dtype)

    def following(self, held: Array, present: Array, past: int, fed: int, filler: int) -> Array:
        """The next call's input, after a call that took `fed` columns, of which the last were `filler`."""
        size, real = self.capacity, fed - filler
        if self.rule is Rule.IN_PLACE:
            if present.shape[2] == size:
                return present
            return np.concatenate([held[:, :, :past], present[:, :, :real], held[:, :, past + real :]], axis=2)
        # A graph for a fixed port may return only its new columns.
        joined = np.concatenate([held, present], axis=2) if size and present.shape[2] == fed else present
        joined = joined[:, :, : joined.shape[2] - filler]
        return fitted(joined, size, 2, at_end=True) if size else np.ascontiguousarray(joined)

    def filled(self, held: Array, past: int) -> Array:
        """Without the columns that no token has reached."""
        if not self.capacity:
            return held
        return held[:, :, :past] if self.rule is Rule.IN_PLACE else held[:, :, -past:]


def fitted(values: Array, size: int, axis: int, at_end: bool) -> Array:
    """Cut, or filled up with zeros, to `size` along an axis. The values stay at its start, or else `at_end`."""
    spare, widths = max(0, size - values.shape[axis]), [(0, 0)] * values.ndim
    widths[axis] = (spare, 0) if at_end else (0, spare)
    return np.pad(values, widths).take(range(-size, 0) if at_end else range(size), axis)


def read_slots(ports: GraphPorts, graph: Graph, known: Mapping[str, tuple[int, ...]]) -> dict[str, StateSlot]:
    """By our names for their inputs. Sizes that a port leaves free are the source's, which are `known`."""
    slots = {}
    for name in ports.pasts:
        theirs, port = ports.inputs[name]
        source = known.get(name.removeprefix(PAST), ())
        source = source if len(source) == len(port.shape) - 1 else (0,) * (len(port.shape) - 1)
        shape = tuple(size or other for size, other in zip(port.shape[1:], source, strict=True))
        if not (shape and all(shape) if is_replaced(name) else len(shape) == 3):
            raise GateError(
                f"Cannot drive {graph.files[0].name}: {theirs} is {port}. Export keys and values as [batch, heads, "
                "past, width], and other state with the batch first and every other size fixed."
            )
        slots[name] = StateSlot(_rule(name, ports, graph), shape, port.dtype)
    return slots


def _rule(name: str, ports: GraphPorts, graph: Graph) -> Rule:
    if is_cross(name) or is_replaced(name):
        return Rule.FIXED if is_cross(name) else Rule.REPLACE
    if not (size := ports.inputs[name][1].shape[2]):
        return Rule.APPEND
    # Where the new tokens come after the whole port, the mask or the output is wider than the port.
    pasts = (
        ports.inputs[past][1].shape[2] or 0 for past in ports.pasts if not is_replaced(past) and not is_cross(past)
    )
    mask = ports.inputs["attention_mask"][1].shape[-1:] if "attention_mask" in ports.inputs else ()
    present = ports.outputs[name.replace(PAST, PRESENT)][1].shape[2:3]
    if max(filter(None, mask), default=0) > max(pasts) or max(filter(None, present), default=0) > size:
        return Rule.APPEND
    writes = any(index in ports.inputs for index in WRITE_INDICES) or any("Scatter" in op for op in graph.operators)
    return Rule.IN_PLACE if writes else Rule.APPEND
