"""The reference's likeliest tokens at each step of a reply, which is all that a server's reply is held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.array_file import load_arrays, save_arrays

_KEPT = 128


@dataclass(frozen=True)
class TopTokens:
    """A reply's tokens, with the top of the distribution that each was chosen from."""

    # [steps]: the reply.
    tokens: Array
    # [steps, kept]: the likeliest tokens, the best first, and their logits.
    ids: Array
    logits: Array
    # [steps]: the logsumexp of all the logits.
    log_total: Array

    @classmethod
    def of(cls, tokens: Sequence[int] | Array, logits: Array) -> "TopTokens":
        """Return the top of whole logits [steps, vocabulary]."""
        kept = min(_KEPT, logits.shape[1])
        # Of tokens that tie, the lowest id comes first, as argmax has it.
        unordered = np.sort(np.argpartition(logits, -kept, axis=1)[:, -kept:], axis=1)
        order = np.argsort(-np.take_along_axis(logits, unordered, axis=1), axis=1, kind="stable")
        ids = np.take_along_axis(unordered, order, axis=1)
        largest = logits.max(axis=1)
        log_total = largest + np.log(np.exp(logits - largest[:, None]).sum(axis=1, dtype=np.float64))
        return cls(np.asarray(tokens), ids.astype(np.int32), np.take_along_axis(logits, ids, axis=1), log_total)

    def logprobs(self, step: int) -> dict[int, float]:
        """Return the log-probability of each of the likeliest tokens at a step, by its id. The best is first."""
        logprobs = self.logits[step] - self.log_total[step]
        return dict(zip(self.ids[step].tolist(), logprobs.tolist(), strict=True))

    def save(self, path: Path) -> None:
        """Write them to an .npz file."""
        save_arrays(path, self)

    @classmethod
    def load(cls, path: Path) -> "TopTokens":
        """Return what `save` wrote to a file."""
        return load_arrays(path, cls)
