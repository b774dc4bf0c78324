"""Requests that only the reference answers, since they need the source's tokenizer, processor or `generate()`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from exportgate.core.arrays import Array
from exportgate.metrics.token_choice import TokenChoice
from exportgate.models.base import Features, Model, Query
from exportgate.models.pytorch.forced_replies import ForcedReply, force_reply, rescore_reply
from exportgate.models.pytorch.reference import ReferenceModel
from exportgate.plan.query_requests import QueryRequest
from exportgate.plan.request import T_co
from exportgate.probes.queries import Cases, make_cases


@dataclass(frozen=True)
class SourceRequest(QueryRequest[T_co]):
    """A request whose side must be the reference."""

    def ask(self, model: Model) -> T_co:
        assert isinstance(model, ReferenceModel)
        return self.ask_source(model)

    @abstractmethod
    def ask_source(self, reference: ReferenceModel) -> T_co: ...


@dataclass(frozen=True)
class MakeCases(SourceRequest[Cases]):
    """The queries that serving libraries are sent."""

    def ask_source(self, reference: ReferenceModel) -> Cases:
        reference.require_preprocessing()
        return make_cases(reference.source, reference.model, reference.tokenizer, reference.processor)


@dataclass(frozen=True)
class TokenizeByFile(SourceRequest[list[int]]):
    """A query's ids by the source's tokenizer.json as it is written, which transformers does not always follow."""

    query: Query

    def ask_source(self, reference: ReferenceModel) -> list[int]:
        return reference.tokens_by_file(self.query)


@dataclass(frozen=True)
class DecodeEach(SourceRequest[list[str]]):
    """The text of each of some tokens."""

    ids: tuple[int, ...]

    def ask_source(self, reference: ReferenceModel) -> list[str]:
        return reference.decode_each(self.ids)


@dataclass(frozen=True)
class ExpectedFeatures(SourceRequest[list[Array]]):
    """The source's features of a query's recording or images, with the known deviations of a client's."""

    query: Query
    client: str
    # That client's features of the query.
    served: Sequence[Features] = field(compare=False)

    def ask_source(self, reference: ReferenceModel) -> list[Array]:
        return reference.expected_features(self.query, self.served)


@dataclass(frozen=True)
class PixelLevel(SourceRequest[float]):
    """How far an image's features move when its pixels are one level of 255 brighter."""

    def ask_source(self, reference: ReferenceModel) -> float:
        return reference.pixel_level()


@dataclass(frozen=True)
class ForceReply(SourceRequest[ForcedReply]):
    """How the source scores each token of somebody else's reply to a query."""

    query: Query
    # The reply, its tokens if the client shows them, and the most tokens that it was allowed.
    text: str
    ids: tuple[int, ...] | None
    limit: int

    def ask_source(self, reference: ReferenceModel) -> ForcedReply:
        return force_reply(reference, self.query, self.text, self.ids, self.limit)


@dataclass(frozen=True)
class RescoreReply(SourceRequest[list[TokenChoice]]):
    """How a graph's `logits` score each token of a reply, after the source's generation settings."""

    query: Query
    reply: ForcedReply
    limit: int
    logits: Array = field(compare=False)
    logits_digest: str

    def ask_source(self, reference: ReferenceModel) -> list[TokenChoice]:
        return rescore_reply(reference, self.query, self.reply, self.limit, self.logits)
