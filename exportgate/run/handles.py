"""What the `runner` and `reference` fixtures give to a test of the user's own."""

from collections.abc import Sequence
from dataclasses import dataclass

from exportgate.core.arrays import Array
from exportgate.models.source import SourceModel
from exportgate.plan.probe_requests import Feed
from exportgate.plan.sides import Side
from exportgate.run.executor import Executor


@dataclass(frozen=True)
class ModelHandle:
    """One side of a cell, which is loaded when it is first asked."""

    side: Side
    source: SourceModel
    executor: Executor

    def logits(self, ids: Sequence[int]) -> Array:
        """Return the logits [length, vocabulary] for one row of token ids."""
        return self.executor.fetch_once(Feed(self.side, self.source.probe(ids))).logits.copy()
