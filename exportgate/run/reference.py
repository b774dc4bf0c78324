"""The source in eager PyTorch, as a handle. Its answers are stored, so it is loaded only for new questions."""

import contextlib
import inspect
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError, Refused
from exportgate.core.files import replacing
from exportgate.core.precision import EXACT, Rounding
from exportgate.metrics.answer import FORMAT, Answer
from exportgate.metrics.odds import Odds
from exportgate.models.graph.model import GraphModel
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import LONGEST_STEP
from exportgate.run import answer_files
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.weights import ExactTwin
from exportgate.store.objects import Store
from exportgate.workers.forking import attempt_in_copies
from exportgate.workers.worker import Worker, WorkerLauncher

_Storing = Callable[[GraphModel, Probe, Path], None]
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
# Probes of up to this many tokens, or logits, take little memory, and are answered side by side.
_SMALL, _FEW_LOGITS = 300, 2**26
_LAYER = re.compile(r"cache \d+\.(value|conv_state|recurrent_state)|module \D+\.\d+")


class Reference:
    def __init__(
        self, model: PreparedModel, store: Store, launcher: WorkerLauncher, twin: ExactTwin | None = None
    ) -> None:
        """With a `twin`, it holds an artifact's own weights."""
        self.name, self._twin = "the exact twin" if twin else "the reference", twin
        self._model, self._store, self._launcher = model, store, launcher
        self._folder = model.source.checkpoint.folder
        self._workers: dict[Rounding, Worker] = {}
        # The answer with the most whole logits, which is that to natural text. Many checks read it.
        self._widest: dict[Path, Answer] = {}
        self._keys: dict[Rounding, str] = {}
        # Entries of the store that hold what it is asked.
        self.others: list[str] = []

    @property
    def needs(self) -> list[str]:
        """What it has used of the store."""
        return [*(f"answers/{key}" for key in self._keys.values()), *self.others]

    def logits(self, ids: Sequence[int]) -> Array:
        """The logits [length, vocabulary] for one row of token ids."""
        return self.answer(self._model.source.probe(ids)).logits.copy()

    def answer(self, probe: Probe, rounding: Rounding = EXACT) -> Answer:
        if (path := self._path(probe, rounding)) in self._widest:
            return self._widest[path]
        try:
            answer = answer_files.load(path, self._folder)
        except _UNREADABLE:
            # An answer that is absent or fails its checksum is worked out again.
            self._ask(partial(_store_answer, self._folder), probe, path, rounding)
            answer = answer_files.load(path, self._folder)
        if rounding == EXACT and all(len(answer.logits) > len(each.logits) for each in self._widest.values()):
            self._widest = {path: answer}
        return answer

    def rerouted(self, probe: Probe, wanted: Answer, usual: float, limit: float) -> Answer:
        """Its answer with its routers' near-ties broken in the way that comes nearest to `wanted`."""
        with self._explaining(probe):
            return self._loaded(EXACT).call("trying a router's ties", _reroute, probe, wanted, usual, limit)

    def of_bare_base(self, probe: Probe) -> Answer:
        """The answer without the adapter. It is not stored."""
        source = self._model.source
        assert source.checkpoint.adapter
        bare = replace(source, checkpoint=source.checkpoint.adapter.base)
        return self._launcher.run("asking the bare base", _answer_once, bare, probe)

    def lacks(self, probes: Iterable[Probe], rounding: Rounding = EXACT) -> list[Probe]:
        return [probe for probe in dict.fromkeys(probes) if not self._path(probe, rounding).exists()]

    def prepare(self, probes: Iterable[Probe], rounding: Rounding = EXACT) -> None:
        """Store these answers and leave memory, before the artifact is loaded."""
        paths = {probe: self._path(probe, rounding) for probe in probes}
        self._store_all(partial(_store_answer, self._folder), paths, rounding)

    def lacks_odds(self, probes: Iterable[Probe]) -> bool:
        return not all(self._odds_path(probe).exists() for probe in probes)

    def prepare_odds(self, probes: Iterable[Probe]) -> None:
        self._store_all(_store_odds, {probe: self._odds_path(probe) for probe in probes}, EXACT)

    def odds(self, probe: Probe) -> Odds:
        """As much of its answer as a score needs."""
        path = self._odds_path(probe)
        with contextlib.suppress(*_UNREADABLE):
            return Odds.load(path)
        self._ask(_store_odds, probe, path, EXACT)
        return Odds.load(path)

    def layers(self, probe: Probe, taps: bool) -> dict[str, Array]:
        """Each layer's cached values, or with `taps`, its output."""
        path = self._path(probe, EXACT).with_suffix(".taps.npz" if taps else ".cache.npz")
        with contextlib.suppress(*_UNREADABLE), np.load(path) as file:
            return {name: file[name] for name in file if name != "format"}
        with self._explaining(probe):
            traced = (
                self.trace(probe) if taps else self._loaded(EXACT).call("asking the reference", GraphModel.trace, probe)
            )
        layers = {name: value for name, value in traced.items() if _LAYER.fullmatch(name)}
        with replacing(path) as temporary:
            np.savez(temporary, allow_pickle=False, format=FORMAT, **layers)
        return layers

    def trace(self, probe: Probe, rounding: Rounding = EXACT) -> dict[str, Array]:
        with contextlib.closing(self._start(rounding, taps=True)) as worker:
            return worker.call("tracing the reference", GraphModel.trace, probe)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _path(self, probe: Probe, rounding: Rounding) -> Path:
        if rounding not in self._keys:
            self._keys[rounding] = value_digest(
                [self._model.identity, asdict(rounding), self._model.code, _code(), self._twin and self._twin.digest]
            )
        return self._store.area("answers") / self._keys[rounding] / f"{probe.digest()}.npz"

    def _start(self, rounding: Rounding, taps: bool) -> Worker:
        return Worker(self._launcher).hold(
            "loading the reference", _load, self._model.source, rounding, taps, self._twin.graphs if self._twin else ()
        )

    def _loaded(self, rounding: Rounding) -> Worker:
        if rounding not in self._workers:
            self._workers[rounding] = self._start(rounding, taps=False)
        return self._workers[rounding]

    def _odds_path(self, probe: Probe) -> Path:
        return self._path(probe, EXACT).with_suffix(".odds.npz")

    def _store_all(self, store: _Storing, paths: Mapping[Probe, Path], rounding: Rounding) -> None:
        if not (new := {probe: path for probe, path in paths.items() if not path.exists()}):
            return
        doing = f"asking {self.name}{'' if rounding == EXACT else ', rounded,'} {len(new)} probe{'s' * (len(new) > 1)}"
        self._launcher.tell(doing)
        facts = self._model.source.facts
        narrow = facts.decoder and not facts.encoder and LONGEST_STEP * facts.decoder.vocabulary <= _FEW_LOGITS
        most = LONGEST_STEP if narrow and not facts.vision else _SMALL
        with self._launcher.counting(doing, lambda: sum(map(Path.exists, new.values())), len(new)):
            if small := sorted((probe for probe in new if probe.size <= most), key=lambda probe: -probe.size):
                with self._explaining(small[-1]):
                    jobs = {probe: new[probe] for probe in small}
                    self._loaded(rounding).call("asking the reference", _store_side_by_side, store, jobs)
            for probe in (probe for probe in new if not new[probe].exists()):
                self._ask(store, probe, new[probe], rounding)
        self.close()

    def _ask(self, store: _Storing, probe: Probe, path: Path, rounding: Rounding) -> None:
        with self._explaining(probe):
            self._loaded(rounding).call("asking the reference", store, probe, path)

    @contextlib.contextmanager
    def _explaining(self, probe: Probe) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            raise GateError(f"PyTorch itself fails on {probe.name} ({probe.describe()}): {error}") from None


def _load(source: SourceModel, rounding: Rounding, taps: bool, weights: Sequence[Path]) -> GraphModel:
    # PyTorch takes fresh pages for each large tensor. With small pages, a long prompt spends a quarter of its time so.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Only an exact twin is merged, since an artifact's weights must find their places in it.
    source = replace(source, checkpoint=replace(source.checkpoint, unmerged=not weights))
    answer_files.prepare(source.checkpoint.folder, source.facts.decoder.vocabulary if source.facts.decoder else 0)
    return source.reference(rounding, taps, weights)


def _answer_once(source: SourceModel, probe: Probe) -> Answer:
    return source.reference().answer(probe)


def _reroute(driver: GraphModel, probe: Probe, wanted: Answer, usual: float, limit: float) -> Answer:
    from exportgate.models.pytorch.rerouting import reroute

    return reroute(driver, probe, wanted, usual, limit)


def _store_answer(checkpoint: Path, driver: GraphModel, probe: Probe, path: Path) -> None:
    answer_files.save(driver.answer(probe), path, checkpoint)


def _store_odds(driver: GraphModel, probe: Probe, path: Path) -> None:
    Odds.of(driver.answer(probe)).save(path)


def _store_side_by_side(driver: GraphModel, store: _Storing, paths: Mapping[Probe, Path]) -> None:
    attempt_in_copies([partial(store, driver, *pair) for pair in paths.items()])


@cache
def _code() -> str:
    return code_digest(Path(inspect.getfile(Odds)), Path(answer_files.__file__))
