"""What is known of a value in a graph without running it: whether it is a number, follows a size, or is a mask."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from exportgate.graphs.signature import SizeAxis


@dataclass(frozen=True)
class Size:
    """A number that is `scale * size + offset`, for a dynamic size or for an index along one."""

    axis: SizeAxis
    scale: float = 1.0
    offset: float = 0.0

    def size_at(self, number: float) -> float:
        """Return the size at which this reaches `number`. A distance between two indices may have either sign."""
        return abs((number - self.offset) / self.scale)


@dataclass(frozen=True)
class Mask:
    """Zeros and ones, whose sum is a length."""


# None stands for anything else.
Element = float | Size | Mask | None
# A short vector, such as a shape, has an entry for each element. Any other tensor has one that stands for all.
Value = tuple[Element, ...]
UNKNOWN: Value = (None,)


def merged(elements: Iterable[Element]) -> Element:
    """Return one element that stands for all of these: a size if any is one, and else a mask if any is one."""
    distinct = list(dict.fromkeys(elements))
    for kind in (Size, Mask):
        for element in distinct:
            if isinstance(element, kind):
                return element
    return distinct[0] if len(distinct) == 1 else None


def pairs(left: Value, right: Value) -> list[tuple[Element, Element]]:
    """Return the elements that meet in an elementwise operation."""
    if len(left) == len(right):
        return list(zip(left, right, strict=True))
    if len(left) == 1 or len(right) == 1:
        return [(one, other) for one in left for other in right]
    return [(merged(left), merged(right))]


def add(left: Element, right: Element) -> Element:
    """Return what is known of a sum."""
    if isinstance(left, Size) and isinstance(right, Size):
        return Size(common_axis(left, right), left.scale, left.offset + right.offset)
    if isinstance(left, Size) and isinstance(right, float):
        return replace(left, offset=left.offset + right)
    if isinstance(left, float) and isinstance(right, Size):
        return add(right, left)
    return _of_numbers_and_masks(operator.add, left, right)


def subtract(left: Element, right: Element) -> Element:
    """Return what is known of a difference."""
    return add(left, multiply(right, -1.0))


def multiply(left: Element, right: Element) -> Element:
    """Return what is known of a product."""
    if isinstance(left, Size) and isinstance(right, Size):
        return Size(common_axis(left, right))
    if isinstance(left, Size) and isinstance(right, float):
        return Size(left.axis, left.scale * right, left.offset * right) if right else 0.0
    if isinstance(left, float) and isinstance(right, Size):
        return multiply(right, left)
    return _of_numbers_and_masks(operator.mul, left, right)


def divide(left: Element, right: Element) -> Element:
    """Return what is known of a quotient."""
    if isinstance(right, float) and right:
        return multiply(left, 1 / right)
    return None


def common_axis(left: Size, right: Size) -> SizeAxis:
    """Return the axis of a value that follows two sizes. In a batch of one row, batch times length is a length."""
    return left.axis if left.axis is right.axis else SizeAxis.LENGTH


def _of_numbers_and_masks(operation: Callable[[float, float], float], left: Element, right: Element) -> Element:
    if isinstance(left, float) and isinstance(right, float):
        return operation(left, right)
    if left is None or right is None:
        return None
    # An inverted mask is still a mask, and masked positions are still positions.
    return merged([left, right])
