"""What xdist's controller tells each of its workers, so that they all see the same cells."""

from dataclasses import dataclass
from typing import Any

import pytest

from exportgate.reports.baseline import Entries
from exportgate.sources.hub_listing import Listing


@dataclass(frozen=True)
class Briefing:
    """What the controller has read at its start. It holds only the plain values that xdist can send."""

    # The folder in which the user typed the command.
    home: str
    # The matrix file and a digest of its text. --model has neither.
    matrix_file: str | None
    matrix_digest: str | None
    # The entries of --baseline, by cell.
    baseline: Entries | None
    # The files of each repository on the hub that has been listed, or why they are unknown.
    listings: dict[str, Listing | str]
    # How many workers share the machine of the one that is told, and its place among them, from 0.
    workers_on_machine: int = 1
    place_on_machine: int = 0


def is_xdist_worker(config: pytest.Config) -> bool:
    """Return whether this process is one of xdist's workers, and not the one that the user started."""
    return hasattr(config, "workerinput")


def send_briefing(node: Any, briefing: Briefing) -> None:
    """Give a briefing to a worker that xdist is about to start."""
    node.workerinput["exportgate"] = dict(vars(briefing))


def received_briefing(config: pytest.Config) -> Briefing | None:
    """Return what this process was told, or None if it is not one of xdist's workers."""
    sent = getattr(config, "workerinput", {}).get("exportgate")
    return Briefing(**sent) if sent else None
