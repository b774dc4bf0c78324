"""Requests that feed a model token ids or tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.metrics.answer import Answer
from exportgate.metrics.odds import Losses, Odds
from exportgate.metrics.top_tokens import TopTokens
from exportgate.models.base import Features, Model
from exportgate.models.graph.model import GraphModel
from exportgate.models.module.code_paths import CodePath, follow
from exportgate.models.pytorch.drafts import reply_from_draft
from exportgate.models.pytorch.reference import ReferenceModel
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item
from exportgate.pipelines.probe import Probe
from exportgate.plan.request import ModelRequest, T_co

# The names in a trace that stand for a whole layer, such as "cache 3.value" or "module model.layers.3".
_LAYER = re.compile(r"cache \d+\.(value|conv_state|recurrent_state)|module \D+\.\d+")


@dataclass(frozen=True)
class ProbeRequest(ModelRequest[T_co]):
    """A request that feeds one probe to a side."""

    probe: Probe

    @property
    def doing(self) -> str:
        return f"running {self.probe.name}"


@dataclass(frozen=True)
class Feed(ProbeRequest[Answer]):
    """A model's outputs for a probe."""

    # Above 0, the probe is fed again though it has been fed before. Each number is one more call.
    repeat: int = 0
    # Whether the reference may cut the answer from its passes over longer sequences that begin with the probe's rows.
    shared: bool = False
    # The artifact's reply to a prompt. With it, the reference's reply ends at the first token that differs.
    draft: Tokens = ()

    def ask(self, model: Model) -> Answer:
        if self.draft:
            assert isinstance(model, ReferenceModel)
            return reply_from_draft(model.loop, self.probe, self.draft)
        return model.answer(self.probe)


@dataclass(frozen=True)
class FeedWithFeatures(ProbeRequest[Answer]):
    """A graph's outputs for a probe of one row, with a client's features of its images or its recording."""

    features: Mapping[Item, Features] = field(compare=False)
    # Arrays cannot be hashed, so their digest tells these requests apart.
    features_digest: str

    def ask(self, model: Model) -> Answer:
        assert isinstance(model, GraphModel)
        return model.with_features(self.features).answer(self.probe)


@dataclass(frozen=True)
class Trace(ProbeRequest[dict[str, Array]]):
    """A model's inner values for a probe: its cache, and its modules' outputs if its side has taps."""

    def ask(self, model: Model) -> dict[str, Array]:
        return model.trace(self.probe)


@dataclass(frozen=True)
class TraceLayers(ProbeRequest[dict[str, Array]]):
    """Of a model's inner values, one for each layer. The reference's are small enough to store."""

    def ask(self, model: Model) -> dict[str, Array]:
        values = model.trace(self.probe)
        return {name: value for name, value in values.items() if _LAYER.fullmatch(name)}


@dataclass(frozen=True)
class OverwrittenOutputs(ProbeRequest[dict[str, bool]]):
    """For each output of one call, whether the next call changes it."""

    def ask(self, model: Model) -> dict[str, bool]:
        return model.overwritten(self.probe)


@dataclass(frozen=True)
class LastLogits(ProbeRequest[list[Array]]):
    """Each row's logits at its last position after each of the probe's steps, which is what a server reads."""

    def ask(self, model: Model) -> list[Array]:
        return model.last_logits(self.probe)


@dataclass(frozen=True)
class NextTokenOdds(ProbeRequest[Odds]):
    """As much of the reference's answer as a score needs. Whole logits for thousands of tokens take gigabytes."""

    def ask(self, model: Model) -> Odds:
        return Odds.of(model.answer(self.probe))


@dataclass(frozen=True)
class ReplyLogits(ProbeRequest[TopTokens]):
    """The reference's likeliest tokens at each step of a reply: its own, or else the probe's last `keep` tokens."""

    def ask(self, model: Model) -> TopTokens:
        plan = self.probe.plan
        assert plan
        assert isinstance(model, ReferenceModel)
        if plan.generate:
            generated = model.answer(self.probe)
            return TopTokens.of(generated.labels, generated.logits)
        return TopTokens.of(plan.rows[0][-plan.keep :], model.forced_logits(self.probe))


@dataclass(frozen=True)
class LossesAgainst(ProbeRequest[Losses]):
    """What a model loses at each position of a text."""

    # The reference's, for the same probe.
    odds: Odds = field(compare=False)

    def ask(self, model: Model) -> Losses:
        return Losses.estimated(model.answer(self.probe), self.odds)


@dataclass(frozen=True)
class TokenLosses(ProbeRequest[Array]):
    """A model's loss on each token of a text, from which its perplexity follows."""

    def ask(self, model: Model) -> Array:
        return model.token_losses(self.probe)


@dataclass(frozen=True)
class Reroute(ProbeRequest[Answer]):
    """The reference's answer with its routers' near-ties broken in the way that comes nearest to a `wanted` one."""

    wanted: Answer = field(compare=False)
    # Arrays cannot be hashed, so their digest tells these requests apart.
    wanted_digest: str
    # Positions with more than the usual error try their ties. Routers' scores may be off by the limit.
    usual_error: float
    limit: float

    @property
    def doing(self) -> str:
        return "trying a router's ties"

    def ask(self, model: Model) -> Answer:
        assert isinstance(model, ReferenceModel)
        return model.reroute(self.probe, self.wanted, self.usual_error, self.limit)


@dataclass(frozen=True)
class RuntimeSettings(ModelRequest[Mapping[str, str]]):
    """What took effect when a model was loaded."""

    @property
    def doing(self) -> str:
        return "reading the runtime's settings"

    def ask(self, model: Model) -> Mapping[str, str]:
        return dict(model.settings())


@dataclass(frozen=True)
class FollowCode(ProbeRequest[CodePath | None]):
    """The path that a probe takes through the Python of a user's module, or None if the module refuses the probe."""

    def ask(self, model: Model) -> CodePath | None:
        try:
            return follow(lambda: model.answer(self.probe))
        except Refused:
            return None
