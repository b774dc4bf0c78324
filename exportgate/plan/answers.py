"""The results of requests, which is all that judging may read."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeVar, cast

from exportgate.plan.request import AnyRequest, Request

T = TypeVar("T")


class Results(Protocol):
    """Each request's value, or the error that it raised. A dict will do."""

    def __contains__(self, request: AnyRequest, /) -> bool: ...

    def __getitem__(self, request: AnyRequest, /) -> Any: ...


class Unanswered(Exception):
    """Judging needs more evidence. Whoever called it runs these requests, and calls it again."""

    def __init__(self, requests: Iterable[AnyRequest]) -> None:
        self.requests = list(requests)
        super().__init__(f"{len(self.requests)} requests have no result")


class Answers:
    """A view of the results so far. Reading one that is missing raises `Unanswered`, and never does any work."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._derived: dict[Hashable, Any] = {}

    def get(self, request: Request[T]) -> T:
        """Return a request's value, or raise the error that it ended in."""
        result = self.value_or_error(request)
        if isinstance(result, Exception):
            raise result
        return result

    def value_or_error(self, request: Request[T]) -> T | Exception:
        """Return a request's value, or the error that it ended in."""
        try:
            return cast(T | Exception, self._results[request])
        except KeyError:
            raise Unanswered([request]) from None

    def get_all(self, requests: Iterable[Request[T]]) -> list[T]:
        """Return the values of some requests. Those that are missing are asked for in one round."""
        requests = list(requests)
        self.need(requests)
        return [self.get(request) for request in requests]

    def need(self, requests: Iterable[AnyRequest]) -> None:
        """Ask in one round for all of these that are missing, so that their side is loaded only once."""
        if missing := [request for request in requests if request not in self._results]:
            raise Unanswered(missing)

    def derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return a value that follows from the results, such as a comparison. It is computed once for its key."""
        if key not in self._derived:
            self._derived[key] = compute()
        return cast(T, self._derived[key])


class Settle(Protocol):
    """Calls a function of the answers, with as many rounds of requests as it takes for that to return."""

    def __call__(self, function: Callable[[Answers], T], /) -> T: ...
