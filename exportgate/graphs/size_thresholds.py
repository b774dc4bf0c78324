"""Finds the sizes that a graph treats specially.

A graph can do something else from some batch size or length on only if it compares a value that follows that size
with a constant, or slices, clamps or looks up by one. This follows each size through the graph, from its shapes,
positions and masks, and notes each constant that one meets. A constant that meets no size is ignored.

To follow sizes through another operator, add it to one of the lists below, or give it a rule in `_SizeTracker`.
"""

import math

import numpy as np

from exportgate.graphs import size_values
from exportgate.graphs.dataflow import Dataflow, Dimension, Operation, usual_axis
from exportgate.graphs.signature import SizeAxis, SizeThreshold
from exportgate.graphs.size_values import UNKNOWN, Element, Mask, Size, Value, merged, pairs

# Every artifact is probed at the sizes below this anyway.
_SMALLEST_THRESHOLD = 3
# A constant this large or larger means "no bound".
_UNBOUNDED = 2**24
# A constant of up to this many elements is a shape or a list of bounds. A longer one is a table.
_LONGEST_VECTOR = 16
_LONGEST_TABLE = 2**18
# A bend is an entry at which the difference between a table's neighbouring entries changes. A table with more than
# this holds data, and not a rule that was folded into a constant.
_MOST_BENDS = 8

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ARITHMETIC = {
    "Add": size_values.add,
    "Sub": size_values.subtract,
    "Mul": size_values.multiply,
    "Div": size_values.divide,
}
# Operators whose output has the elements of their first input, near enough.
_KEEPING = (
    "Abs",
    "Cast",
    "CastLike",
    "Ceil",
    "Flatten",
    "Floor",
    "Identity",
    "Reshape",
    "Round",
    "Squeeze",
    "Unsqueeze",
)
# Operators whose output has some of those elements, in any order.
_CHOOSING = (
    *("Expand", "GatherElements", "GatherND", "Pad", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd"),
    *("ScatterElements", "ScatterND", "Tile", "Transpose"),
)
_LOGICAL = ("And", "Not", "Or", "Xor")
# Operators that make a length, or a position, out of a mask.
_COUNTING = ("ArgMax", "ArgMin", "NonZero", "ReduceSum")
# Words in the names of the inputs that hold positions or lengths.
_POSITION_INPUTS = ("position", "write_indices", "seqlen", "length")


def find_thresholds(flow: Dataflow) -> tuple[SizeThreshold, ...]:
    """Return the batch sizes and lengths around which a graph may behave differently, in order."""
    tracker = _SizeTracker(flow)
    for operation in flow.operations:
        tracker.visit(operation)
    return tuple(sorted(tracker.thresholds))


class _SizeTracker:
    """Works out what is known of each value in turn, and notes thresholds on the way."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._values = {name: _input_value(name) for name in flow.inputs}
        self.thresholds: set[SizeThreshold] = set()
        self._rules = {
            **dict.fromkeys(_COMPARISONS, self._compare),
            **dict.fromkeys(_ARITHMETIC, self._arithmetic),
            **dict.fromkeys(_KEEPING, self._keep),
            **dict.fromkeys(_CHOOSING, self._choose),
            **dict.fromkeys(_LOGICAL, self._logical),
            **dict.fromkeys(_COUNTING, self._count),
            **dict.fromkeys(("Clip", "Max", "Min", "Relu"), self._clamp),
            "Concat": self._concat,
            "CumSum": self._cumulative_sum,
            "Gather": self._gather,
            "GroupQueryAttention": self._windowed_attention,
            "Mod": self._remainder,
            "Neg": self._negate,
            "Range": self._range,
            "Shape": self._shape,
            "Size": self._element_count,
            "Slice": self._slice,
            "Trilu": self._triangle,
            "Where": self._where,
        }

    def visit(self, operation: Operation) -> None:
        rule = self._rules.get(operation.operator)
        if rule and operation.outputs:
            self._values[operation.outputs[0]] = rule(operation) or UNKNOWN

    # What is known so far.

    def _value(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = self._constant_value(name)
        return self._values[name]

    def _constant_value(self, name: str) -> Value:
        constant = self._flow.constants.get(name)
        if constant is None or math.prod(constant.shape) > _LONGEST_VECTOR:
            return UNKNOWN
        values = constant.read()
        if values is None or values.dtype.kind not in "biuf" or not values.size:
            return UNKNOWN
        return tuple(float(value) for value in values.flat)

    def _shape_of(self, name: str) -> tuple[Dimension, ...] | None:
        if name in self._flow.constants:
            return self._flow.constants[name].shape
        return self._flow.shape_of(name)

    def _vector(self, name: str) -> Value | None:
        """Return a value if it is a short vector whose elements are known one by one."""
        value = self._value(name)
        if len(value) > 1 and self._shape_of(name) in (None, (None,), (len(value),)):
            return value
        return None

    # Thresholds.

    def _note(self, axis: SizeAxis, size: float) -> None:
        """Record a threshold, unless its size is too small or too large to be one."""
        if _SMALLEST_THRESHOLD <= size < _UNBOUNDED:
            self.thresholds.add(SizeThreshold(axis, round(size)))

    def _note_meeting(self, left: Element, right: Element) -> None:
        """Note the size at which two elements are equal."""
        if isinstance(left, Size) and isinstance(right, Size):
            # A sliding window compares one position with another less the window.
            self._note(size_values.common_axis(left, right), left.size_at(right.offset))
        elif isinstance(left, Size) and isinstance(right, float):
            self._note(left.axis, left.size_at(right))
            if abs(left.scale) < 1 and right >= 0 and right.is_integer():
                # A quotient that is rounded down stays equal for a whole bucket of sizes, which has a second edge.
                self._note(left.axis, left.size_at(right + 1))
        elif isinstance(left, float) and isinstance(right, Size):
            self._note_meeting(right, left)

    def _look_up(self, table: str, length: int, index: Size) -> Value:
        """Note where a fixed axis that is indexed by a size ends or bends, and return what the lookup gives."""
        self._note(index.axis, index.size_at(length))
        constant = self._flow.constants.get(table)
        is_list = constant is not None and math.prod(constant.shape) == length <= _LONGEST_TABLE
        entries = constant.read() if constant and is_list else None
        if entries is None or entries.dtype.kind not in "biuf":
            return (merged(self._value(table)),)
        steps = np.diff(entries.ravel().astype(np.float64))
        bends = np.flatnonzero(steps[1:] != steps[:-1]) + 1
        if length <= _LONGEST_VECTOR:
            # A short table is one of buckets, and any two may differ.
            bends = np.flatnonzero(steps) + 1
        elif len(bends) > _MOST_BENDS:
            return UNKNOWN
        for bend in bends:
            self._note(index.axis, index.size_at(float(bend)))
        # BERT takes its positions from a stored list of them.
        if len(steps) and steps[0] == 1:
            return (Size(index.axis, offset=float(entries.flat[0])),)
        return UNKNOWN

    # A rule for each kind of operation. It returns what is known of the first output.

    def _keep(self, operation: Operation) -> Value:
        return self._value(operation.input(0))

    def _choose(self, operation: Operation) -> Value:
        """Return what is known of an output that has some of its first input's elements, in any order."""
        return (merged(self._value(operation.input(0))),)

    def _logical(self, operation: Operation) -> Value:
        return (Mask(),)

    def _operands(self, operation: Operation, first: int = 0) -> list[tuple[Element, Element]]:
        """Return the elements that meet in an elementwise operation on the input at `first` and the one after it."""
        return pairs(self._value(operation.input(first)), self._value(operation.input(first + 1)))

    def _arithmetic(self, operation: Operation) -> Value:
        combine = _ARITHMETIC[operation.operator]
        return tuple(combine(left, right) for left, right in self._operands(operation))

    def _negate(self, operation: Operation) -> Value:
        return tuple(size_values.multiply(element, -1.0) for element in self._value(operation.input(0)))

    def _compare(self, operation: Operation) -> Value:
        for left, right in self._operands(operation):
            self._note_meeting(left, right)
        return (Mask(),)

    def _clamp(self, operation: Operation) -> Value:
        result = self._value(operation.input(0))
        bounds: list[Value] = [(0.0,)]
        if operation.operator != "Relu":
            bounds = [self._value(name) for name in operation.inputs[1:] if name]
        for bound in bounds:
            met = pairs(result, bound)
            for left, right in met:
                self._note_meeting(left, right)
            result = tuple(merged(pair) for pair in met)
        return result

    def _remainder(self, operation: Operation) -> Value:
        result: list[Element] = []
        for dividend, divisor in self._operands(operation):
            if isinstance(dividend, Size):
                self._note_meeting(Size(dividend.axis, dividend.scale), divisor)
            result.append(dividend if isinstance(dividend, Size) else None)
        return tuple(result)

    def _where(self, operation: Operation) -> Value:
        return tuple(merged(pair) for pair in self._operands(operation, first=1))

    def _concat(self, operation: Operation) -> Value:
        elements = tuple(element for name in operation.inputs for element in self._value(name))
        return elements if len(elements) <= _LONGEST_VECTOR else (merged(elements),)

    def _count(self, operation: Operation) -> Value:
        is_mask = isinstance(merged(self._value(operation.input(0))), Mask)
        return (Size(SizeAxis.LENGTH),) if is_mask else UNKNOWN

    def _cumulative_sum(self, operation: Operation) -> Value:
        # Positions are the running sum of a mask, or of ones.
        return (Size(SizeAxis.LENGTH),)

    def _element_count(self, operation: Operation) -> Value:
        return (Size(SizeAxis.LENGTH),)

    def _shape(self, operation: Operation) -> Value:
        start = operation.attributes.get("start", 0)
        end = operation.attributes.get("end")
        shape = self._shape_of(operation.input(0))
        if shape is None:
            # Of a tensor whose rank is not known, any axis but the first may be a length.
            is_first_axis_alone = (start, end) == (0, 1)
            return (Size(SizeAxis.BATCH if is_first_axis_alone else SizeAxis.LENGTH),)
        elements: list[Element] = []
        for index, dimension in enumerate(shape):
            if isinstance(dimension, int):
                elements.append(float(dimension))
            else:
                elements.append(Size(dimension or usual_axis(index)))
        return tuple(elements[start:end])

    def _range(self, operation: Operation) -> Value:
        """Return what is known of a Range: its elements are indices along the size that its start or limit follows."""
        start = merged(self._value(operation.input(0)))
        limit = merged(self._value(operation.input(1)))
        if isinstance(start, Size):
            return (start,)
        if not isinstance(limit, Size):
            return UNKNOWN
        first = start if isinstance(start, float) else 0.0
        if first > limit.offset:
            # The range is empty up to this size.
            self._note(limit.axis, limit.size_at(first))
        return (Size(limit.axis, offset=first),)

    def _gather(self, operation: Operation) -> Value:
        """Return what is known of a lookup in a table by a size, or of elements that are picked from a shape."""
        data = operation.input(0)
        indices = self._value(operation.input(1))
        index = merged(indices)
        if isinstance(index, Size):
            dimension = _dimension(self._shape_of(data), operation.attributes.get("axis", 0))
            if isinstance(dimension, int):
                return self._look_up(data, dimension, index)
        vector = self._vector(data)
        positions = _integers(indices)
        if vector and positions and all(-len(vector) <= position < len(vector) for position in positions):
            return tuple(vector[position] for position in positions)
        return self._choose(operation)

    def _slice(self, operation: Operation) -> Value:
        """Note the constants at which a Slice cuts a free axis, and the end of a table that it cuts by a size."""
        data = operation.input(0)
        starts = self._value(operation.input(1))
        stops = self._value(operation.input(2))
        vector = self._vector(data)
        bounds = _integers(starts + stops)
        if vector and len(bounds) == 2:
            return vector[bounds[0] : bounds[1]]
        result = self._choose(operation)
        axes = _integers(self._value(operation.input(3))) if operation.input(3) else list(range(len(starts)))
        for axis, start, stop in zip(axes, starts, stops, strict=False):
            dimension = self._sliced_dimension(data, axis)
            index = merged([stop, start])
            if isinstance(dimension, SizeAxis):
                self._note_bound(dimension, start)
                self._note_bound(dimension, stop)
            elif dimension is not None and isinstance(index, Size):
                result = self._look_up(data, dimension, index)
        return result

    def _sliced_dimension(self, data: str, axis: int) -> Dimension:
        """Return the dimension that a Slice cuts. If the graph does not say, guess, or give None for features."""
        shape = self._shape_of(data)
        dimension = _dimension(shape, axis)
        if dimension is not None:
            return dimension
        rank = len(shape) if shape else None
        is_last_axis = axis == -1 or axis + 1 == rank
        # The last axis of a matrix may be a length, as in input_ids.
        holds_features = is_last_axis and rank != 2 and merged(self._value(data)) is None
        return None if holds_features else usual_axis(axis)

    def _note_bound(self, axis: SizeAxis, bound: Element) -> None:
        """Note the size at which a slice's bound, counted from either end of a free axis, starts to cut."""
        if isinstance(bound, float):
            self._note(axis, abs(bound))
        elif isinstance(bound, Size):
            self._note(axis, bound.size_at(0))

    def _triangle(self, operation: Operation) -> Value:
        # A diagonal other than the main one makes a window.
        self._note_bound(SizeAxis.LENGTH, merged(self._value(operation.input(1))))
        return self._choose(operation)

    def _windowed_attention(self, operation: Operation) -> Value:
        self._note(SizeAxis.LENGTH, operation.attributes.get("local_window_size", -1))
        return UNKNOWN


def _input_value(name: str) -> Value:
    """Return what a graph's input holds, going by its name: a mask, positions, or anything else."""
    if "mask" in name:
        return (Mask(),)
    if any(word in name for word in _POSITION_INPUTS):
        return (Size(SizeAxis.LENGTH),)
    return UNKNOWN


def _dimension(shape: tuple[Dimension, ...] | None, axis: int) -> Dimension:
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    return shape[axis]


def _integers(value: Value) -> list[int]:
    """Return a value's elements if all of them are finite numbers, and else none."""
    numbers = [int(element) for element in value if isinstance(element, float) and math.isfinite(element)]
    return numbers if len(numbers) == len(value) else []
