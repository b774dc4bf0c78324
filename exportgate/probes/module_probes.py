"""The probes of a user's own module: rows of its samples, in batches of any size and with its free axes resized."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from exportgate.core.errors import NotApplicable
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item, RowItem, as_type
from exportgate.pipelines.module_facts import FreeAxis, ModuleFacts
from exportgate.pipelines.probe import Probe
from exportgate.probes.probe_maker import LONGEST_REPLY, ONE_ROW, ChooseIds, Padding, ProbeMaker

# The size of each free axis.
Size = tuple[int, ...]

_BATCH_SIZES = (1, 2, 3, 17, 64)
# How many rows the natural input has, and each batch of the user's rows.
_NATURAL_ROWS = 64
_FEWEST_FOR_A_MEAN = 16
_DRAWN_CASES = 24
_MOST_DRAWN_ROWS = 12
# A batch has at most this many values in its inputs and outputs, unless that leaves fewer rows than a few.
_MOST_VALUES = 2_000_000
_FEW_ROWS = 3
# Past this size, attention over an axis costs too much, however few values it has.
_LONGEST = 4200


class ModuleProbeMaker(ProbeMaker):
    """Nothing is padded: all the rows of a probe have one size."""

    @property
    def takes_tokens(self) -> bool:
        return False

    # Single probes.

    def of_rows(self, name: str, count: int, size: Size | None = None, offset: int = 0) -> Probe:
        """Return a batch of rows from `offset` on. The module may refuse another `size` than that of the samples."""
        size = size or self._module.usual_size
        items = [self._rows[(offset + index) % len(self._rows)].with_size(size) for index in range(count)]
        return Probe(name, tuple(items), served=False, tentative=size != self._module.usual_size)

    def batch(
        self,
        name: str,
        width: int,
        padding: Padding = ONE_ROW,
        steps: Sequence[int] = (),
        offset: int = 0,
        keep: int = 16,
    ) -> Probe:
        return self.of_rows(name, len(padding), offset=offset)

    def whole(self, name: str, items: Sequence[Item], keep: int | None = None, among: int = 1) -> Probe:
        return Probe(name, tuple(items), served=False)

    def answered(self, items: Iterable[Item], tokens: int = LONGEST_REPLY) -> list[Probe]:
        return [Probe(item.name, (item,), served=False, label=item.label, origin=item.origin) for item in items]

    def smallest(self) -> Probe:
        return self.of_rows("two rows", 2)

    # The groups.

    def text(self) -> list[Probe]:
        return self.natural()[:1]

    def natural(self) -> list[Probe]:
        """Return rows from all over the samples, in batches of one size."""
        count = min(len(self._rows), max(_FEWEST_FOR_A_MEAN, self._affordable(_NATURAL_ROWS)))
        rows = [self._rows[index * len(self._rows) // count] for index in range(count)]
        size = min(count, self.limits.max_batch or count)
        return [self.whole("your samples", rows[start : start + size]) for start in range(0, count - size + 1, size)]

    def inputs(self) -> list[Probe]:
        """Return every row, in batches."""
        size = min(self._affordable(_NATURAL_ROWS), self.limits.max_batch or _NATURAL_ROWS)
        batches = [self._rows[start : start + size] for start in range(0, len(self._rows), size)]
        return [self.whole(f"your rows {rows[0].row} to {rows[-1].row}", rows) for rows in batches]

    def watched(self) -> list[Probe]:
        return self.answered(self._rows)

    def graded(self) -> list[Probe]:
        # Its rows have no labels.
        return []

    def degenerate(self) -> list[Probe]:
        if not any(tensor.is_float for tensor in self._module.inputs.values()):
            raise NotApplicable("it takes no floats")
        zeros = replace(self._rows[0], label="a row of zeros", origin="", own=False, constant=0)
        return [Probe(zeros.label, (zeros,), served=False, tentative=True)]

    def long(self) -> list[Probe]:
        if not self._module.free_axes:
            raise NotApplicable("it has no free axis beside the batch")
        return self._longest()

    def far(self) -> list[Probe]:
        raise NotApplicable("it takes no tokens")

    def repeated(self) -> list[Probe]:
        return [self.of_rows("a repeated call", 2)]

    def edges(self) -> list[Probe]:
        """Return batches of several sizes, and every size that the module is known to take on each free axis."""
        counts = dict.fromkeys(self._affordable(count) for count in _BATCH_SIZES)
        probes = [self.of_rows(f"a batch of {count}", count, offset=count) for count in counts]
        for axis in self._module.free_axes:
            probes += [self._resized(axis, side) for side in self._sizes(axis)]
        return probes

    def padded(self) -> list[Probe]:
        raise NotApplicable("its rows are fed as they are in your samples, with any padding that they have there")

    def batched(self) -> list[Probe]:
        if self._module.mixes_rows:
            raise NotApplicable("the rows of a batch affect each other in the original too")
        return [self.of_rows(f"a batch of {count}", self._affordable(count), offset=count) for count in (2, 3, 17)]

    def drawn(self) -> list[Probe]:
        chance = random.Random(self.seed)
        probes = []
        for number in range(1, _DRAWN_CASES + 1):
            size = self._drawn_size(chance)
            count = self._affordable(chance.randint(1, _MOST_DRAWN_ROWS), size)
            offset = chance.randrange(len(self._rows))
            probes.append(self.of_rows(f"drawn case {number} of seed {self.seed}", count, size, offset))
        return probes

    # Sizes that the artifact's graph treats specially.

    def is_untried_length(self, size: int) -> bool:
        return bool(self._module.free_axes)

    def affords_length(self, size: int) -> bool:
        return any(self._affords(axis, size + 1) for axis in self._module.free_axes)

    def affords_batch(self, count: int) -> bool:
        return self._affordable(count) == count

    def around_length(self, size: int) -> dict[str, list[Probe]]:
        # The graph does not say which of the free axes it means.
        axes = [axis for axis in self._module.free_axes if self._affords(axis, size + 1)]
        return {"edges": [self._resized(axis, side) for axis in axes for side in (size - 1, size, size + 1) if side]}

    # What the interface asks of models that take tokens.

    @property
    def _passage(self) -> Tokens:
        return ()

    def _feeding_ids(self, name: str, choose: ChooseIds) -> list[Probe]:
        return []

    def _for_other_outputs(self, probe: Probe) -> list[Probe]:
        return []

    def outputs(self) -> list[Probe]:
        raise NotApplicable("all of its outputs are compared on every input")

    # Steps that several groups share.

    @property
    def _module(self) -> ModuleFacts:
        assert self.facts.module
        return self.facts.module

    @cached_property
    def _rows(self) -> list[RowItem]:
        """All the rows in their order, with those that are kept for calibration."""
        samples = self.facts.samples
        rows = [as_type(item, RowItem) for item in (*samples.own, *samples.calibration)]
        return sorted(rows, key=lambda item: item.row)

    def _longest(self) -> list[Probe]:
        return [self._resized(axis, self._sizes(axis)[-1]) for axis in self._module.free_axes]

    def _sizes(self, axis: FreeAxis) -> list[int]:
        """Return the sizes that an axis is probed at: up to `reach`, or to twice the samples' if that is more."""
        largest = min(max(self.reach, 2 * axis.usual), self.limits.max_length or math.inf)
        return [side for side in axis.sizes if side <= largest] or [axis.usual]

    def _with_side(self, axis: FreeAxis, side: int) -> Size:
        return tuple(side if each is axis else each.usual for each in self._module.free_axes)

    def _resized(self, axis: FreeAxis, side: int) -> Probe:
        """Return two rows with one axis at this size, and the others as in the samples."""
        return self.of_rows(f"size {side} on {axis.in_words}", 2, self._with_side(axis, side), offset=side)

    def _drawn_size(self, chance: random.Random) -> Size:
        """Return a size for each free axis. Where the module has taken every size that was tried, any may be drawn."""
        size = []
        for axis in self._module.free_axes:
            sizes = [side for side in self._sizes(axis) if side <= max(64, 2 * axis.usual)] or [axis.usual]
            takes_any = {axis.usual - 1, axis.usual + 1} <= {0, *sizes}
            size.append(chance.randint(sizes[0], sizes[-1]) if takes_any else chance.choice(sizes))
        return tuple(size)

    def _row_values(self, size: Size | None) -> float:
        """Return about how many values a row of this size has, in its inputs and outputs."""
        usual = self._module.usual_size
        return self._module.row_values * math.prod(size or usual) / math.prod(usual)

    def _affordable(self, count: int, size: Size | None = None) -> int:
        """Return as many of `count` rows as are worth their cost."""
        return min(count, max(_FEW_ROWS, int(_MOST_VALUES / self._row_values(size))))

    def _affords(self, axis: FreeAxis, side: int) -> bool:
        return side <= axis.sizes[-1] or (
            side <= _LONGEST and self._row_values(self._with_side(axis, side)) <= _MOST_VALUES
        )
