"""All that a client is asked, and what it said."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from exportgate.core.arrays import Array
from exportgate.core.errors import CannotLoad, NotApplicable
from exportgate.models.base import Features, Reply
from exportgate.plan.answers import Answers
from exportgate.plan.query_requests import (
    Encode,
    Generate,
    GenerateSecondTurn,
    KnownObstacle,
    Preprocess,
    StopIds,
    Tokenize,
)
from exportgate.plan.request import Request
from exportgate.plan.setup import Setup
from exportgate.plan.sides import REFERENCE, ClientSide
from exportgate.plan.source_requests import MakeCases
from exportgate.probes.queries import Case, Cases, second_turn

T = TypeVar("T")
_NEW_TOKENS = 24
# What a client answers to one input.
Served = Reply | Mapping[str, Array]


@dataclass(frozen=True)
class Part(Generic[T]):
    """What a client said to one kind of call: a value for each input, or else why it gave none."""

    said: Mapping[Case, T]
    # What it raised. Or that it has no such call, which is no fault.
    error: str = ""
    absence: str = ""


@dataclass(frozen=True)
class Transcript:
    """All that one client said: its end tokens, its answers in each way of serving, and the inputs that it made."""

    # None if it does not show them.
    stop_ids: list[int] | None
    alone: Part[Served]
    batch: Part[Served]
    second_turn: Part[Served]
    tokens: Part[list[int]]
    features: Part[Sequence[Features]]


def reply_limit(setup: Setup) -> int:
    """Return the most tokens that a reply may have."""
    longest = setup.source.facts.max_length
    return max(1, min(_NEW_TOKENS, longest // 8)) if longest else _NEW_TOKENS


def transcribe(setup: Setup, answers: Answers, side: ClientSide) -> Transcript:
    """Return what a client says to every case, all on one load. It raises `CannotLoad` if it cannot load the folder."""
    return answers.derived(("transcript", side), lambda: _Interview(setup, answers, side).transcript())


@dataclass(frozen=True)
class _Interview:
    """Asks one client everything, and gathers its transcript."""

    setup: Setup
    answers: Answers
    side: ClientSide

    @property
    def _cases(self) -> Cases:
        return self.answers.get(MakeCases(REFERENCE))

    def transcript(self) -> Transcript:
        cases = self._cases
        loaded = self.answers.value_or_error(KnownObstacle(self.side))
        if isinstance(loaded, CannotLoad):
            raise loaded
        stop_ids = self.answers.value_or_error(StopIds(self.side)) if self.setup.source.task.pipeline.decoder else None
        alone = self._served([[case] for case in cases.alone])
        # Tokens and features come last, since a client may have to load a tapped copy of the folder to show them.
        return Transcript(
            stop_ids=None if isinstance(stop_ids, Exception) else stop_ids,
            alone=alone,
            batch=self._batch(),
            second_turn=self._second_turn(alone),
            tokens=self._tokens(),
            features=self._features(),
        )

    def _served(self, batches: Sequence[Sequence[Case]]) -> Part[Served]:
        requests = [self._serving(batch) for batch in batches]
        if failure := self._failure(requests):
            return failure
        said: dict[Case, Served] = {}
        for batch, request in zip(batches, requests, strict=True):
            said.update(zip(batch, self.answers.get(request), strict=True))
        return Part(said)

    def _serving(self, batch: Sequence[Case]) -> Request[Sequence[Served]]:
        queries = tuple(case.query for case in batch)
        if self.setup.source.task.pipeline.decoder:
            return Generate(self.side, queries, reply_limit(self.setup))
        return Encode(self.side, queries)

    def _batch(self) -> Part[Served]:
        limits = self.setup.capabilities.limits
        if not self._cases.batch or limits.max_batch == 1 or limits.padding == "none":
            return Part({}, absence="it takes no padded batch")
        return self._served([self._cases.batch])

    def _second_turn(self, alone: Part[Served]) -> Part[Served]:
        pipeline = self.setup.source.task.pipeline
        if pipeline.encoder or pipeline.has_vision:
            return Part({}, absence="it holds no conversation in text")
        first = self._cases.alone[0]
        reply = alone.said.get(first)
        if not isinstance(reply, Reply):
            return alone
        case = second_turn(first, reply.text)
        return self._each({case: GenerateSecondTurn(self.side, first.query, case.query, reply_limit(self.setup))})

    def _tokens(self) -> Part[list[int]]:
        cases = self._cases
        takes_text = bool(cases.tokenized) or self.setup.source.task.pipeline.has_vision
        # An engine's rounding does not change its inputs.
        if self.side.exact or not takes_text:
            return Part({})
        every_case = (*cases.alone, *cases.batch, *cases.tokenized)
        return self._each({case: Tokenize(self.side, case.query) for case in every_case})

    def _features(self) -> Part[Sequence[Features]]:
        if self.side.exact:
            return Part({})
        with_media = [case for case in self._cases.alone if case.query.images or case.query.sound is not None]
        return self._each({case: Preprocess(self.side, case.query) for case in with_media})

    def _each(self, requests: Mapping[Case, Request[T]]) -> Part[T]:
        if failure := self._failure(list(requests.values())):
            return failure
        return Part({case: self.answers.get(request) for case, request in requests.items()})

    def _failure(self, requests: Sequence[Request[Any]]) -> Part[Any] | None:
        """Return the part for the first of some calls that raised, or None if all were answered."""
        self.answers.need(requests)
        for request in requests:
            result = self.answers.value_or_error(request)
            if isinstance(result, NotApplicable):
                return Part({}, absence=str(result))
            if isinstance(result, Exception):
                return Part({}, error=f"{result} {self.answers.get(KnownObstacle(self.side))}".strip())
        return None
