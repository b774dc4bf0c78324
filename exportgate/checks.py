"""The built-in checks: which there are, and which cells each is for."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from exportgate.matrix.schema import Cell

F = TypeVar("F", bound=Callable[..., None])

SUITES = {
    "artifact": "the files are valid, self-contained and as promised",
    "logits": "outputs match the original's",
    "tokens": "greedy generation matches the original's",
    "kvcache": "decoding through the cache matches the original's",
    "shapes": "any batch, length and padding gives the original's outputs",
    "quality": "the loss on natural text is within its budget",
}


def only_for(applies: Callable[[Cell], object]) -> Callable[[F], F]:
    """A check that other cells do not have at all, so that it is not counted as skipped there."""

    def mark(check: F) -> F:
        vars(check)["exportgate_applies"] = applies
        return check

    return mark


def applies(check: Any, cell: Cell) -> bool:
    return bool(getattr(check, "exportgate_applies", bool)(cell))


def suite_module(suite: str) -> ModuleType:
    return import_module(f"exportgate.suites.test_{suite}")


@cache
def all_checks() -> dict[str, Any]:
    modules = map(suite_module, SUITES)
    return {name: check for module in modules for name, check in vars(module).items() if name.startswith("test_")}
