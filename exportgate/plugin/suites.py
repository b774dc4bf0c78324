"""The built-in checks: which there are, and which cells each is for."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from exportgate.matrix.schema import Cell
from exportgate.plan.claims import Claim, claim_of


@dataclass(frozen=True)
class Suite:
    """One file of checks in `suites/`."""

    # What its checks prove together.
    claim: str
    # Whether they compare the artifact's answers with the reference's, and so fail too if plain input does.
    compares_answers: bool = False


SUITES = {
    "artifact": Suite("the files are valid, self-contained and as promised"),
    "weights": Suite("the matrices in the files are the checkpoint's, or a fair rounding of them"),
    "logits": Suite("on the test inputs, outputs match the original's", compares_answers=True),
    "tokens": Suite("on the test prompts, greedy generation matches but for near-ties", compares_answers=True),
    "kvcache": Suite("decoding through the cache matches, in the steps that were tried", compares_answers=True),
    "shapes": Suite("outputs match at the batch sizes, lengths and paddings that were tried", compares_answers=True),
    "quality": Suite("its precision explains its error, and the loss is within its budgets", compares_answers=True),
    "serving": Suite("the libraries that it was tried in answer as transformers does"),
    "endpoint": Suite("the server answers as the original does"),
    "latency": Suite("the times that have a limit are within it"),
    "upgrade": Suite("nothing has gone or become worse since the baseline"),
}


def suite_module(suite: str) -> ModuleType:
    """Return the module that holds a suite's checks."""
    return import_module(f"exportgate.suites.test_{suite}")


def suites_folder() -> Path:
    """Return the folder in which the suites are installed."""
    return Path(str(suite_module("artifact").__file__)).parent


@cache
def all_checks() -> dict[str, Claim]:
    """Return the claim of every built-in check, by the check's name and in the order in which they run."""
    claims = {}
    for name, suite in _suite_of_each_check().items():
        claims[name] = claim_of(getattr(suite_module(suite), name))
    return claims


def checks_of(cell: Cell) -> dict[str, str]:
    """Return the suite of each check that a cell has, by the check's name and in order."""
    claims = all_checks()
    return {name: suite for name, suite in _suite_of_each_check().items() if claims[name].applies(cell)}


@cache
def _suite_of_each_check() -> dict[str, str]:
    suites = {}
    for suite in SUITES:
        for name in vars(suite_module(suite)):
            if name.startswith("test_"):
                suites[name] = suite
    return suites
