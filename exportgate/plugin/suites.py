"""The built-in checks: which there are, and which cells each is for."""

from functools import cache
from importlib import import_module
from types import ModuleType

from exportgate.checks.claims import Claim, claim_of
from exportgate.matrix.schema import Cell

SUITES = {
    "artifact": "the files are valid, self-contained and as promised",
    "weights": "the weights in the files are the checkpoint's",
    "logits": "outputs match the original's",
    "tokens": "greedy generation matches the original's",
    "kvcache": "decoding through the cache matches the original's",
    "shapes": "any batch, length and padding gives the original's outputs",
    "quality": "the loss on natural text is within its budget",
    "serving": "the libraries that serve it answer as transformers does",
    "latency": "time and memory are within their budgets",
    "upgrade": "nothing has gone or become worse since the baseline",
}


def suite_module(suite: str) -> ModuleType:
    return import_module(f"exportgate.suites.test_{suite}")


@cache
def all_checks() -> dict[str, Claim]:
    found = (pair for suite in SUITES for pair in vars(suite_module(suite)).items())
    return {name: claim_of(check) for name, check in found if name.startswith("test_")}


@cache
def _suite_of_each_check() -> dict[str, str]:
    return {name: suite for suite in SUITES for name in vars(suite_module(suite)) if name in all_checks()}


def checks_of(cell: Cell) -> dict[str, str]:
    """Return the suite of each check that a cell has, by the check's name and in order."""
    return {name: suite for name, suite in _suite_of_each_check().items() if all_checks()[name].applies(cell)}
