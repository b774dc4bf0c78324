"""Typical inputs, for a quantiser that sets its scales from them."""

from collections.abc import Mapping
from typing import Any

from exportgate.runtimes.base import Array, Graph, Session
from exportgate.tasks.text_generation.driver import Driver
from exportgate.tasks.text_generation.facts import Facts
from exportgate.tasks.text_generation.probe import Probe
from exportgate.tasks.text_generation.wiring import wire

_MOST_TEXTS, _LONGEST = 64, 128


class _Recorder(Session):
    def __init__(self, session: Session) -> None:
        self._session = session
        self.feeds: list[Mapping[str, Array]] = []

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        self.feeds.append(feeds)
        return self._session.run(feeds)


def calibration(graph: Graph, session: Session, facts: Facts) -> list[Mapping[str, Array]]:
    """Never the passage that quality is measured on, which would flatter the result."""
    recorder, wiring = _Recorder(session), wire({"model": graph}, facts, {}, None)
    driver = Driver({"model": recorder}, wiring, facts, {})
    for ids in (facts.inputs or [*facts.prompts, *facts.scripts])[:_MOST_TEXTS]:
        driver.replay(Probe.of("calibration", ids[: min(_LONGEST, facts.max_length or _LONGEST)]).fit(wiring.limits))
    return recorder.feeds
