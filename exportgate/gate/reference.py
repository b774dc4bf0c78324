"""The source in eager PyTorch, as a handle. Its answers are stored, so it is loaded only for new questions."""

import contextlib
import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from exportgate.content import value_digest
from exportgate.errors import GateError, Refused
from exportgate.gate.subject import Subject
from exportgate.parity.answer import Answer
from exportgate.precision import Rounding
from exportgate.runtimes.base import Array
from exportgate.store import Store
from exportgate.tasks import Driver, Probe, Probes
from exportgate.workers.worker import Worker, Workplace

EXACT = Rounding()


class Reference:
    def __init__(self, subject: Subject, probes: Probes, store: Store, place: Workplace) -> None:
        self.probes = probes
        self._subject, self._store, self._place = subject, store, place
        self._workers: dict[Rounding, Worker] = {}

    def logits(self, ids: Any) -> Array:
        """The logits [length, vocabulary] for one row of token ids."""
        return self.answer(self._subject.task.probe(ids)).logits

    def answer(self, probe: Probe, rounding: Rounding = EXACT) -> Answer:
        path = self._path(probe, rounding)
        # An answer that is absent or fails its checksum is worked out again.
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return Answer.load(path)
        self._ask(probe, rounding)
        return Answer.load(path)

    def prepare(self, probes: Iterable[Probe], rounding: Rounding = EXACT) -> None:
        """Store these answers and leave memory, before the artifact is loaded."""
        if new := [probe for probe in dict.fromkeys(probes) if not self._path(probe, rounding).exists()]:
            self._place.tell(f"asking the reference{'' if rounding == EXACT else ', rounded,'} {len(new)} probes")
            for probe in new:
                self._ask(probe, rounding)
            self.close()

    def trace(self, probe: Probe, rounding: Rounding = EXACT) -> dict[str, Array]:
        with contextlib.closing(self._start(rounding, taps=True)) as worker:
            return worker.call("tracing the reference", _trace, probe)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _path(self, probe: Probe, rounding: Rounding) -> Path:
        key = value_digest([self._subject.identity, asdict(rounding), self._subject.task_code])
        return self._store.area("answers") / key / f"{probe.digest()}.npz"

    def _start(self, rounding: Rounding, taps: bool) -> Worker:
        subject = self._subject
        arguments = (subject.checkpoint, subject.facts, rounding, taps)
        return Worker(self._place).hold("loading the reference", subject.task.reference, *arguments)

    def _ask(self, probe: Probe, rounding: Rounding) -> None:
        if rounding not in self._workers:
            self._workers[rounding] = self._start(rounding, taps=False)
        try:
            self._workers[rounding].call("asking the reference", _store_answer, probe, self._path(probe, rounding))
        except Refused as error:
            raise GateError(f"PyTorch itself fails on {probe.name} ({probe.describe()}): {error}") from None


def _store_answer(driver: Driver, probe: Probe, path: Path) -> None:
    driver.replay(probe).save(path)


def _trace(driver: Driver, probe: Probe) -> dict[str, Array]:
    return driver.trace(probe)
