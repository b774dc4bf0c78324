"""The one interface of everything that answers: the PyTorch reference, an artifact in its runtime, a serving library.

A serving library's Model runs in that library's own interpreter, so this file imports only numpy.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from exportgate.core.arrays import Array, digest_arrays
from exportgate.core.errors import NotApplicable
from exportgate.timing.workload import Workload

if TYPE_CHECKING:
    from exportgate.metrics.answer import Answer
    from exportgate.pipelines.probe import Probe

Message = Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Query:
    """What a user sends: a text or two, a chat, a recording, or images with or without a question.

    Two queries are equal if they hold the same.
    """

    text: str = ""
    # The second text of a pair, such as the passage that goes with a question.
    second: str = ""
    chat: tuple[Message, ...] = ()
    # The tools that a chat may call. Only a server is sent any.
    tools: tuple[Mapping[str, object], ...] = ()
    # One channel at the model's rate.
    sound: Array | None = None
    # Each is [height, width, RGB], in bytes.
    images: tuple[Array, ...] = ()

    @cached_property
    def _contents(self) -> tuple[str, ...]:
        media = self.images if self.sound is None else (self.sound, *self.images)
        return self.text, self.second, repr((self.chat, self.tools)), digest_arrays(*media)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Query) and self._contents == other._contents

    def __hash__(self) -> int:
        return hash(self._contents)


@dataclass(frozen=True)
class Reply:
    """What a model generates for a query."""

    text: str
    # The generated tokens, if the library shows them. The end token may be left out.
    ids: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Features:
    """What a library feeds the model for one image or recording, with a batch axis of 1."""

    # The model's input, such as pixel_values.
    name: str
    values: Array
    # The width and height to which it resized the image, if it is known to round them otherwise than transformers.
    resized_to: tuple[int, int] | None = None
    # Whether its last frame reads zeros past the end of a full window, where transformers reflects the recording.
    zero_padded: bool = False


class Model:
    """Something loaded that answers. It lives in a worker.

    It takes probes, which are token ids and tensors that we have prepared, or queries, which it prepares itself, or
    both. A subclass leaves out what it cannot do, and a check that needs that is reported as not applicable.
    """

    # Probes.

    def answer(self, probe: "Probe") -> "Answer":
        """Feed the probe's rows in its steps, and return the outputs. `Capabilities.returns` says how much of them."""
        raise NotApplicable("it takes no token ids or tensors")

    def token_losses(self, probe: "Probe") -> Array:
        """Return minus the log-probability of each token but the first, for a probe of one row of text."""
        raise NotApplicable("it gives no probabilities of a text's own tokens")

    def trace(self, probe: "Probe") -> dict[str, Array]:
        """Return its inner values for the probe: its cache, and its modules' outputs if it was loaded to show them."""
        raise NotApplicable("it shows no inner values")

    def overwritten(self, probe: "Probe") -> dict[str, bool]:
        """Return, for each output of one call, whether the next call changes it."""
        raise NotApplicable("it returns copies of its outputs")

    def last_logits(self, probe: "Probe") -> list[Array]:
        """Return what a server reads after each step: every row's logits at its last column."""
        raise NotApplicable("it shows no logits")

    # Queries.

    def tokens(self, query: Query) -> Sequence[int]:
        """Return the ids of a text, a pair, a chat or a prompt with images, by its own tokenizer."""
        raise NotApplicable("it does not show its tokens")

    def features(self, query: Query) -> Sequence[Features]:
        """Return what its own preprocessing makes of the recording, or of each image."""
        raise NotApplicable("it does not show its features")

    def generate(self, queries: Sequence[Query], limit: int) -> Sequence[Reply]:
        """Return its greedy replies of up to `limit` tokens, generated as one batch."""
        raise NotApplicable("it generates nothing")

    def go_on(self, query: Query, limit: int) -> Reply:
        """Return its reply to a query that continues the last one and its reply, so that it may keep its cache."""
        return self.generate([query], limit)[0]

    def outputs(self, queries: Sequence[Query]) -> Sequence[Mapping[str, Array]]:
        """Return each row's unpadded outputs by transformers' names, if it is a model that does not generate."""
        raise NotApplicable("it only generates")

    # The model itself.

    def stop_ids(self) -> Sequence[int]:
        """Return the tokens at which it ends a reply."""
        raise NotApplicable("it does not show its end tokens")

    def settings(self) -> Mapping[str, str]:
        """Return what took effect when it was loaded, such as its device and the precision of its arithmetic."""
        return {}

    def serve(self, workload: Workload) -> Iterator[str]:
        """Make one request that is timed. After each step, yield its kind: "encode", "prompt" or "decode"."""
        raise NotApplicable("it cannot be timed")

    def advice(self) -> str:
        """Return a hint at why its library may serve these files wrongly, and how to mend that, or "" for none."""
        return ""
