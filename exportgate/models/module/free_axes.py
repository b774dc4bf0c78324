"""Finds which of a module's free axes must have one size, and which sizes it takes. This runs in a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, suggest
from exportgate.models.module.eager import ModuleSession
from exportgate.pipelines.module_facts import BATCH, FreeAxis, TensorFacts
from exportgate.pipelines.module_feeds import resized_rows
from exportgate.sources.user_code import describe_error

# An input's name and the number of one of its axes.
Place = tuple[str, int]

# Small sizes, odd ones, and multiples of the strides that networks have.
_SIZES = (1, 2, 3, 4, 5, 7, 8, 11, 13, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 160, 256, 300, 512, 640, 1040)
# An axis grows until a row has this many values, and at least to twice its size in the samples.
MOST_ROW_VALUES = 200_000


def find_free_axes(
    session: ModuleSession, arrays: Mapping[str, Array], dtypes: Mapping[str, str], dynamic: Sequence[Place]
) -> tuple[dict[str, TensorFacts], tuple[FreeAxis, ...]]:
    """Return the facts of each input, and the free axes among theirs. `dynamic` is what the user has declared free."""
    for name, axis in dynamic:
        _require_axis(arrays, name, axis)
    trials = _Trials(session, arrays, dtypes)
    groups: list[list[Place]] = []
    for size in dict.fromkeys(arrays[name].shape[axis] for name, axis in dynamic):
        groups += trials.tied([(name, axis) for name, axis in dynamic if arrays[name].shape[axis] == size])
    return trials.inputs(groups), tuple(trials.free_axis(group) for group in groups)


def _require_axis(arrays: Mapping[str, Array], name: str, axis: int) -> None:
    if name not in arrays:
        raise GateError(f"`dynamic` names {name}, which the samples lack. {suggest(name, arrays)}")
    if axis >= arrays[name].ndim:
        raise GateError(
            f"`dynamic` names axis {axis} of {name}, whose shape is {list(arrays[name].shape)}. "
            "Axes count from 0, which is the batch."
        )


def _axis_name(group: Sequence[Place]) -> str:
    name, axis = group[0]
    return f"{name.replace('.', '_')}_{axis}"


@dataclass(frozen=True)
class _Trials:
    """Runs the module on one row, with a group of axes at other sizes."""

    session: ModuleSession
    arrays: Mapping[str, Array]
    dtypes: Mapping[str, str]

    def tied(self, places: list[Place]) -> list[list[Place]]:
        """Return some axes of one size in groups, each of which must keep one size, as a sequence and its mask must."""
        groups = []
        while places:
            group = list(places)
            together = self._taken_of_a_few(group)
            # The first axis is free of another if it takes the same sizes without that.
            for other in places[1:]:
                without = [place for place in group if place != other]
                if together <= self._taken_of_a_few(without):
                    group = without
            groups.append(group)
            places = [place for place in places if place not in group]
        return groups

    def free_axis(self, group: list[Place]) -> FreeAxis:
        """Return a group as one axis, with the sizes that the module takes on it."""
        name, axis = group[0]
        usual = self.arrays[name].shape[axis]
        in_words = f"axis {axis} of {name}"
        failures = {size: self._failure(group, size) for size in self._new_sizes(group)}
        taken = [size for size, failure in failures.items() if failure is None]
        # A size of 1 may only be broadcast.
        if not set(taken) - {1}:
            raise GateError(
                f"`dynamic` frees {in_words}, and the module takes no other size there than {usual}. At {usual + 1} it "
                f"raises {failures[usual + 1]}. Free the same axis of any mask too, or take it out of `dynamic`."
            )
        return FreeAxis(_axis_name(group), in_words, usual, tuple(sorted([usual, *taken])))

    def inputs(self, groups: Sequence[Sequence[Place]]) -> dict[str, TensorFacts]:
        """Return the facts of each input, if these groups are its free axes."""
        names = {place: _axis_name(group) for group in groups for place in group}
        inputs = {}
        for name, dtype in self.dtypes.items():
            axes = [names.get((name, axis), size) for axis, size in enumerate(self.arrays[name].shape)]
            inputs[name] = TensorFacts(dtype, (BATCH, *axes[1:]))
        return inputs

    def _taken_of_a_few(self, group: list[Place]) -> set[int]:
        """Return those of a few sizes, smaller and larger than the samples', that the module takes on a group."""
        name, axis = group[0]
        usual = self.arrays[name].shape[axis]
        sizes = {usual // 2, usual - 1, usual + 1, 2 * usual} - {0, 1}
        return {size for size in sizes if self._failure(group, size) is None}

    def _new_sizes(self, group: list[Place]) -> list[int]:
        name, axis = group[0]
        usual = self.arrays[name].shape[axis]
        row_values = sum(self.arrays[name][0].size for name, _ in group)
        largest = max(2 * usual, usual * MOST_ROW_VALUES // max(1, row_values))
        # The same axis twice, as in an attention mask, grows as a square.
        if len({name for name, _ in group}) < len(group):
            largest = max(2 * usual, int(usual * (largest / usual) ** 0.5))
        sizes = {*_SIZES, usual // 2, usual - 1, usual + 1, usual * 3 // 2, 2 * usual}
        return sorted(size for size in sizes if 0 < size <= largest and size != usual)

    def _failure(self, group: list[Place], size: int) -> str | None:
        """Return the error that the module raises with a group of axes at this size, or None if it takes that."""
        try:
            self.session.run(resized_rows(self.arrays, self.inputs([group]), [0], {_axis_name(group): size}))
        except Exception as error:
            return describe_error(error)
        return None
