"""The built-in checks: which there are, and which cells each is for."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType

from exportgate.matrix.schema import Cell
from exportgate.plan.claims import Claim, claim_of


@dataclass(frozen=True)
class Suite:
    # What its checks prove together.
    claim: str
    # Whether they compare the artifact's answers with the reference's, and so fail too if plain input does.
    compares_answers: bool = False


SUITES = {
    "artifact": Suite("the files are valid, self-contained and as promised"),
    "weights": Suite("the weights in the files are the checkpoint's"),
    "logits": Suite("outputs match the original's", compares_answers=True),
    "tokens": Suite("greedy generation matches the original's", compares_answers=True),
    "kvcache": Suite("decoding through the cache matches the original's", compares_answers=True),
    "shapes": Suite("any batch, length and padding gives the original's outputs", compares_answers=True),
    "quality": Suite("the loss on natural text is within its budget", compares_answers=True),
    "serving": Suite("the libraries that serve it answer as transformers does"),
    "latency": Suite("time and memory are within their budgets"),
    "upgrade": Suite("nothing has gone or become worse since the baseline"),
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
