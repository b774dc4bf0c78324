"""Finds a branch or a size of a user's module that a trace has baked into its export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from exportgate.judge.matching import WrongAnswer
from exportgate.models.module.code_paths import CodePath
from exportgate.pipelines.items import size_of
from exportgate.pipelines.module_facts import FreeAxis, ModuleFacts
from exportgate.pipelines.probe import Probe

_BATCH_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 16, 32)
# How many probes are tried on each path through the module's code.
_TRIED_ON_A_PATH = 6


@dataclass(frozen=True)
class BakedInSearch:
    """Tries variations of a probe that an export of a module answers wrongly."""

    facts: ModuleFacts
    # Returns what is wrong with the export's answer to a probe, or None if it is right.
    attempt: Callable[[Probe], WrongAnswer | None]
    # Returns the path of a probe through the module's code, or None if the module refuses the probe.
    path_of: Callable[[Probe], CodePath | None]

    def branch(self, failing: Probe, others: Sequence[Probe]) -> str | None:
        """Return the branch in words, if the export is mostly wrong on one path of the code, and right on another."""
        by_path: dict[CodePath, list[Probe]] = {}
        for probe in dict.fromkeys([failing, *others]):
            if path := self.path_of(probe):
                by_path.setdefault(path, []).append(probe)
        if len(by_path) < 2:
            return None

        failing_path, *other_paths = by_path
        tried = by_path[failing_path][:_TRIED_ON_A_PATH]
        # On some inputs, both ways give the same answer.
        if 2 * sum(self.attempt(probe) is not None for probe in tried) <= len(tried):
            return None
        for path in other_paths:
            fork = failing_path.fork(path)
            if fork and not any(self.attempt(probe) for probe in by_path[path][:_TRIED_ON_A_PATH]):
                return (
                    f"its trace has baked in a branch or a loop. It is right only for inputs that go one way at "
                    f"{fork}, and this one goes another. Write that without Python's control flow, as with torch.where"
                )
        return None

    def size(self, failing: Probe, wrong: WrongAnswer) -> str | None:
        """Return the size in words, if the export is right at exactly one size of the batch or of a free axis."""
        if failing.fixed_axes:
            return None
        for axis in self.facts.free_axes:
            right = self._right_sizes({side: self._resized(failing, axis, side) for side in axis.sizes})
            # At a size of 1 many a mistake makes no difference.
            if len(right) == 1 and right[0] > 1:
                return _baked_size(right[0], axis.in_words)

        batches = {count: failing.rows([row % failing.batch for row in range(count)]) for count in _BATCH_SIZES}
        right = self._right_sizes(batches)
        # Rows that affect each other are right alone too, but they give an answer in any batch.
        if len(right) == 1 and (right[0] > 1 or wrong.first is None):
            return _baked_size(right[0], "the batch")
        return None

    def _right_sizes(self, probes: Mapping[int, Probe]) -> list[int]:
        """Return the sizes whose probes are answered rightly, up to the second."""
        right: list[int] = []
        for size, probe in probes.items():
            if len(right) < 2 and self.attempt(replace(probe, tentative=True)) is None and self.path_of(probe):
                right.append(size)
        return right

    def _resized(self, probe: Probe, axis: FreeAxis, side: int) -> Probe:
        sizes = self.facts.sizes_by_name(size_of(probe.items[0])) | {axis.name: side}
        return replace(probe, items=tuple(item.with_size(sizes.values()) for item in probe.items))


def _baked_size(size: int, axis: str) -> str:
    return (
        f"its trace has baked in a size of {size} for {axis}: it is right at that size, and at no other. Look in "
        "forward for a size that becomes a Python number, as through int(), len() or range(), and export again"
    )
