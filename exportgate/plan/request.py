"""The base classes of requests. A serving library's interpreter imports this, so it needs only numpy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from exportgate.models.base import Model
from exportgate.plan.sides import Side

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Request(Generic[T_co]):
    """One piece of work, whose result has the given type. Equal requests are done once."""


@dataclass(frozen=True)
class ModelRequest(Request[T_co], ABC):
    """A request that a loaded model answers."""

    side: Side

    @abstractmethod
    def ask(self, model: Model) -> T_co:
        """Return the result. This runs in the worker that holds the model."""

    @property
    @abstractmethod
    def doing(self) -> str:
        """What the worker is busy with, for messages such as "still running a long prompt"."""


AnyRequest = Request[Any]
