"""Requests that send a model raw text, images or audio. A serving library's interpreter imports this file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.core.arrays import Array
from exportgate.models.base import Features, Model, Query, Reply
from exportgate.plan.request import ModelRequest, T_co
from exportgate.plan.sides import ClientSide


@dataclass(frozen=True)
class QueryRequest(ModelRequest[T_co]):
    """A request that a serving library answers, or the reference as transformers serves it."""

    @property
    def doing(self) -> str:
        return f"asking {self.side.client if isinstance(self.side, ClientSide) else 'transformers'}"


@dataclass(frozen=True)
class Tokenize(QueryRequest[list[int]]):
    """A query's ids, by the model's own tokenizer and chat template."""

    query: Query

    def ask(self, model: Model) -> list[int]:
        return list(model.tokens(self.query))


@dataclass(frozen=True)
class Preprocess(QueryRequest[Sequence[Features]]):
    """The features of a query's recording or images, by the model's own preprocessing."""

    query: Query

    def ask(self, model: Model) -> Sequence[Features]:
        return model.features(self.query)


@dataclass(frozen=True)
class Generate(QueryRequest[Sequence[Reply]]):
    """A model's greedy replies to one batch of queries."""

    queries: tuple[Query, ...]
    # The most tokens that a reply may have.
    limit: int

    def ask(self, model: Model) -> Sequence[Reply]:
        return model.generate(self.queries, self.limit)


@dataclass(frozen=True)
class GenerateSecondTurn(QueryRequest[Reply]):
    """A model's reply to a `second` query, just after it has replied to the `first`, whose cache it may keep."""

    first: Query
    second: Query
    limit: int

    def ask(self, model: Model) -> Reply:
        model.generate([self.first], self.limit)
        return model.go_on(self.second, self.limit)


@dataclass(frozen=True)
class Encode(QueryRequest[Sequence[Mapping[str, Array]]]):
    """The outputs of a model that does not generate, for one batch of queries."""

    queries: tuple[Query, ...]

    def ask(self, model: Model) -> Sequence[Mapping[str, Array]]:
        return model.outputs(self.queries)


@dataclass(frozen=True)
class StopIds(QueryRequest[list[int]]):
    """The tokens at which a model ends a reply."""

    def ask(self, model: Model) -> list[int]:
        return list(model.stop_ids())


@dataclass(frozen=True)
class KnownObstacle(QueryRequest[str]):
    """What is known to keep a serving library from serving the folder. It is empty if nothing is."""

    def ask(self, model: Model) -> str:
        return model.advice()
