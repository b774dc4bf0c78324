"""The selected claims' requests as one list, made before any side is loaded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeGuard

from exportgate.plan.claims import Claim
from exportgate.plan.probe_requests import Feed, NextTokenOdds, ReplyLogits, TokenLosses, TraceLayers
from exportgate.plan.request import AnyRequest
from exportgate.plan.setup import Setup
from exportgate.plan.sides import ReferenceSide

StoredRequest = Feed | NextTokenOdds | ReplyLogits | TokenLosses | TraceLayers


def is_stored(request: AnyRequest) -> TypeGuard[StoredRequest]:
    """Return whether a request's result is kept in the store, for the model's other targets and later runs."""
    return isinstance(request, StoredRequest) and isinstance(request.side, ReferenceSide)


@dataclass(frozen=True)
class Plan:
    """What the selected checks of one cell ask before any of them is judged."""

    # Each selected check's first round of requests, by its name. Checks that ask the same share the work.
    by_check: Mapping[str, tuple[AnyRequest, ...]]

    @property
    def requests(self) -> list[AnyRequest]:
        """All the requests, each once."""
        return list(dict.fromkeys(request for requests in self.by_check.values() for request in requests))

    @property
    def of_the_reference(self) -> list[StoredRequest]:
        """The requests that run before the first check, so that PyTorch can leave memory to the artifact."""
        return [request for request in self.requests if is_stored(request)]

    def still_needed(self, finished: Collection[str]) -> set[AnyRequest]:
        """Return the requests of all the checks but those that have finished."""
        return {request for name, requests in self.by_check.items() if name not in finished for request in requests}


def make_plan(claims: Mapping[str, Claim], setup: Setup) -> Plan:
    """Return the plan for some claims, which are given by their checks' names."""
    by_check = {}
    for name, claim in claims.items():
        requests = [request for ask in claim.asks for request in ask.requests(setup)]
        by_check[name] = tuple(dict.fromkeys(requests))
    return Plan(by_check)
