"""The built-in checks: which there are, and which cells each is for."""

from collections.abc import Callable, Collection, Iterable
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
    "latency": "time and memory are within their budgets",
    "upgrade": "nothing has gone or become worse since the baseline",
}


def only_for(applies: Callable[[Cell], object]) -> Callable[[F], F]:
    """A check that other cells do not have at all, so that it is not counted as skipped there."""

    def mark(check: F) -> F:
        vars(check)["exportgate_applies"] = applies
        return check

    return mark


def even_if_gone(check: F) -> F:
    """A check that is also for a baseline's cell which the matrix no longer has."""
    vars(check)["exportgate_if_gone"] = True
    return check


def applies(check: Any, cell: Cell) -> bool:
    there = not cell.gone or hasattr(check, "exportgate_if_gone")
    return there and bool(getattr(check, "exportgate_applies", bool)(cell))


def checks_of(cell: Cell) -> list[str]:
    return [name for name, check in all_checks().items() if applies(check, cell)]


def is_upgrade(name: str) -> bool:
    """Whether a check's verdict is about a baseline, and not about the build alone."""
    return name.startswith("test_") and hasattr(suite_module("upgrade"), name)


def suites_of(checks: Collection[str]) -> list[str]:
    return [suite for suite in SUITES if any(hasattr(suite_module(suite), check) for check in checks)]


def names_read(checks: Iterable[str]) -> set[str]:
    """Among them are the groups of probes that these checks take, as in `probes.text`."""
    return {name for check in checks for name in all_checks()[check].__code__.co_names}


def suite_module(suite: str) -> ModuleType:
    return import_module(f"exportgate.suites.test_{suite}")


@cache
def all_checks() -> dict[str, Any]:
    modules = map(suite_module, SUITES)
    return {name: check for module in modules for name, check in vars(module).items() if name.startswith("test_")}
