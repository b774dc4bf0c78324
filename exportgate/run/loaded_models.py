"""The one place that loads a cell's sides for its checks. Each lives in a worker of its own."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from exportgate.core.errors import CannotLoad, GateError, NotApplicable, NotRecorded, Refused, WorkerLost, summarise
from exportgate.models.artifact import Artifact
from exportgate.models.graph.model import GraphModel
from exportgate.models.pytorch.reference import ReferenceModel
from exportgate.models.source import SourceModel
from exportgate.plan.pairing import LARGE_MODEL
from exportgate.plan.probe_requests import ProbeRequest, RuntimeSettings
from exportgate.plan.readings import TwinFit
from exportgate.plan.request import ModelRequest
from exportgate.plan.sides import (
    ARTIFACT,
    REFERENCE,
    UNROUNDED_ARTIFACT,
    ArtifactSide,
    ClientSide,
    ReferenceSide,
    Side,
    before_rounding,
)
from exportgate.probes.makers import probe_maker
from exportgate.run.opening import open_layout
from exportgate.run.serving_libraries import launcher_for, serving_of
from exportgate.run.steps import BuiltCell, Export
from exportgate.workers.worker import Worker

T = TypeVar("T")
# Most checks ask these, so they stay in memory from one check to the next. Any other side is an extra.
_RESIDENT = (ARTIFACT, UNROUNDED_ARTIFACT)
# Above this many parameters, a runtime is told to spare memory at some cost in time.
_VERY_LARGE = 1_000_000_000
# Above this many, the reference runs on the GPU under --gpu.
_WORTH_A_GPU = 50_000_000


@dataclass(frozen=True)
class _Loaded:
    worker: Worker
    # Ends the worker, and deletes the files that were copied for it.
    cleanup: ExitStack


class LoadedModels:
    """The sides of one cell that are in memory."""

    def __init__(self, cell: BuiltCell) -> None:
        """Only a `cell` that is an Export has sides other than the reference."""
        self._cell = cell
        self._loaded: dict[Side, _Loaded] = {}
        # Whether the sides of a large model leave memory for each other.
        self.take_turns = True
        self.runtime_settings: Mapping[str, str] | None = None
        # A small model is answered sooner than CUDA starts. A client's queries and a user's module stay on the CPU.
        facts, context = cell.model.source.facts, cell.context
        can_move = not context.cell.clients and not facts.module
        self._tries_gpu = context.run_config.gpu and can_move and facts.parameters.needed > _WORTH_A_GPU
        self._gpu_matches_cpu = False
        # "GPU", "CPU" or both: where a reference has been loaded.
        self.reference_devices: set[str] = set()

    def is_on_gpu(self, side: Side) -> bool:
        """Return whether a side is a reference that is loaded on the GPU."""
        return isinstance(side, ReferenceSide) and self._tries_gpu and side in self._loaded

    def use_gpu(self, wanted: bool) -> None:
        """Take the references out of memory, and say where they are loaded from now on."""
        self._tries_gpu = wanted
        for side in list(self._loaded):
            if isinstance(side, ReferenceSide):
                self.unload_side(side)

    def leave_gpu(self, reason: Exception) -> None:
        """Load the references on the CPU from now on, and tell the user why."""
        self._cell.context.launcher.tell(f"the reference moves to the CPU. On the GPU: {reason}")
        self.use_gpu(False)

    def worker(self, side: Side) -> Worker:
        """Return the worker that holds a side, which is loaded if it is not yet."""
        if isinstance(side, ReferenceSide) and self._cell.model.recording:
            raise NotRecorded("some answers that the recording lacks, since they need the source itself")
        if self._can_round_into(side):
            self._round_into(side)
        if side not in self._loaded:
            self.make_room(side)
            with ExitStack() as cleanup:
                worker = cleanup.enter_context(closing(self._load(side, cleanup)))
                self._loaded[side] = _Loaded(worker, cleanup.pop_all())
            if side == ARTIFACT:
                self.runtime_settings = self.ask(RuntimeSettings(ARTIFACT))
        return self._loaded[side].worker

    def in_loading_order(self, sides: Sequence[Side]) -> list[Side]:
        """Return the sides in the order that loads least: a loaded reference first, and twins after their reference."""
        # Each reference with the twins that can be made from it. Any other side is by itself.
        by_unrounded: dict[Side, list[Side]] = {}
        for side in sides:
            by_unrounded.setdefault(before_rounding(side), []).append(side)
        loaded = [side for side in by_unrounded if isinstance(side, ReferenceSide) and side in self._loaded]
        ordered = []
        for unrounded in dict.fromkeys([*loaded, *by_unrounded]):
            ordered += sorted(by_unrounded[unrounded], key=lambda side: side != unrounded)
        return ordered

    def ask(self, request: ModelRequest[T]) -> T:
        """Return a request's result from its side, which is loaded if it is not yet."""
        try:
            return self.worker(request.side).call(request.doing, request.ask)
        except Refused as error:
            if isinstance(request.side, ReferenceSide) and isinstance(request, ProbeRequest):
                raise reference_failure(request, error) from None
            raise

    def make_room(self, entering: Side | None = None) -> None:
        """Before a large model is loaded once more, take its other sides out of memory.

        `entering` is the side that is about to load, or None for a reading. The resident sides stay for each other.
        """
        if not self._sides_take_turns():
            return
        if entering in _RESIDENT:
            self.unload_extras()
        else:
            self.unload()

    def unload_extras(self, next_side: Side | None = None) -> None:
        """Take every side out of memory, but for the resident ones, and any that is or will become the `next_side`."""
        staying = [*_RESIDENT, next_side]
        if next_side and self._can_round_into(next_side):
            staying.append(before_rounding(next_side))
        for side in list(self._loaded):
            if side not in staying:
                self.unload_side(side)

    def unload(self) -> None:
        """Take every side out of memory."""
        for side in list(self._loaded):
            self.unload_side(side)

    def unload_side(self, side: Side) -> None:
        """Take a side out of memory, if it is there."""
        if loaded := self._loaded.pop(side, None):
            loaded.cleanup.close()

    @property
    def _export(self) -> Export:
        assert isinstance(self._cell, Export)
        return self._cell

    def _sides_take_turns(self) -> bool:
        source = self._cell.model.source
        return self.take_turns and (source.is_streamed or source.facts.parameters.needed > LARGE_MODEL)

    def _can_round_into(self, side: Side) -> bool:
        """Return whether a side is a twin that is not loaded, of a loaded reference that would have to leave for it."""
        reference = before_rounding(side)
        if side in self._loaded or reference not in self._loaded:
            return False
        return self._sides_take_turns() and not self.is_on_gpu(reference)

    def _round_into(self, side: Side) -> None:
        """Round a loaded reference into its twin, which spares loading the checkpoint again."""
        assert isinstance(side, ReferenceSide)
        loaded = self._loaded.pop(before_rounding(side))
        # A worker that fails at this ends itself.
        loaded.worker.hold("rounding the reference", ReferenceModel.rounded, side.rounding)
        self._loaded[side] = loaded

    def _load(self, side: Side, cleanup: ExitStack) -> Worker:
        """Return a new worker that holds a side. Files that are copied for it are deleted when `cleanup` closes."""
        context, source = self._cell.context, self._cell.model.source
        if isinstance(side, ReferenceSide):
            return self._load_reference(side)
        if isinstance(side, ArtifactSide):
            artifact = self._artifact_as(side, cleanup)
            return Worker(context.device_launcher).hold("loading the artifact", _load_artifact, artifact, source)
        return self._load_client(side)

    def _load_reference(self, side: ReferenceSide) -> Worker:
        """Return a worker that holds a reference: under --gpu on the GPU, if it fits and answers rightly there."""
        launcher, source = self._cell.context.launcher, self._cell.model.source
        weights = tuple(self._export.artifact.files.values()) if side.exact_weights else ()
        if self._tries_gpu:
            try:
                # Only the plain reference can be held against the CPU, so no twin moves before it has.
                if side != REFERENCE and not self._gpu_matches_cpu:
                    self._load_on_gpu(REFERENCE, ()).close()
                return self._load_on_gpu(side, weights)
            except WorkerLost:
                raise
            except GateError as error:
                self.leave_gpu(error)
        self.reference_devices.add("CPU")
        doing = "putting the artifact's weights into the reference" if weights else "loading the reference"
        return Worker(launcher).hold(doing, load_reference, source, side, weights)

    def _load_on_gpu(self, side: ReferenceSide, weights: tuple[Path, ...]) -> Worker:
        worker = Worker(replace(self._cell.context.launcher, fresh=True))
        worker.hold("loading the reference on the GPU", load_reference_on_gpu, self._cell.model.source, side, weights)
        if not self._gpu_matches_cpu:
            self._cell.context.launcher.tell("the reference runs on the GPU, where it answers as on the CPU")
        self._gpu_matches_cpu = True
        self.reference_devices.add("GPU")
        return worker

    def _load_client(self, side: ClientSide) -> Worker:
        context = self._export.context
        client = next(client for client in context.cell.clients if client.name == side.client)
        launcher = launcher_for(client, context.launcher)
        launcher.tell(f"serving it in {client.name}{' with its rounding off' if side.exact else ''}")
        serving = serving_of(self._export.artifact, self._export.model.source, side.exact)
        try:
            return Worker(launcher).hold(f"loading it in {client.name}", client.server, serving)
        except WorkerLost:
            raise
        except (GateError, NotApplicable) as error:
            raise CannotLoad(str(error)) from None

    def _artifact_as(self, side: ArtifactSide, cleanup: ExitStack) -> Artifact:
        """Return the artifact with the files and the way of loading that a side asks for."""
        context, source, artifact = self._export.context, self._export.model.source, self._export.artifact
        if side.layout is not None:
            artifact = open_layout(artifact, artifact.extra.layouts[side.layout], source, context.launcher)
        if side.moved:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir=context.store.area("drafts")))
            artifact = _copied(artifact, Path(folder))
        tapped: set[str] = set()
        if side.taps:
            for role in artifact.files:
                tapped.update(artifact.module_outputs(role, source.facts).values())
        loading = replace(
            artifact.loading,
            optimise=side.optimised,
            round_activations=side.rounds_activations,
            every_position=artifact.loading.every_position and not side.last_position_only,
            watch_range=side.watches_range,
            defaults=side.runtime_defaults,
            taps=tuple(tapped),
            frugal=source.facts.parameters.needed > _VERY_LARGE,
        )
        return replace(artifact, loading=loading)


def reference_failure(request: ProbeRequest[object], error: Refused) -> GateError | NotApplicable:
    """Return the error for a probe that the source itself refuses, which is no fault of the artifact's."""
    if request.probe.tentative:
        return NotApplicable(f"PyTorch itself fails on {request.probe.name}: {error}")
    return GateError(f"PyTorch itself fails on {request.probe.name} ({request.probe.describe()}): {error}")


def _copied(artifact: Artifact, folder: Path) -> Artifact:
    """Copy the artifact into a folder. A file that is missing, or outside its own folder, is left behind."""
    home = artifact.files["model"].parent
    files = list(home.rglob("*")) if artifact.own else artifact.graph_files
    if artifact.is_whole_model and not artifact.own:
        # Weights alone need their config, and any code that it names.
        files += [*home.glob("*.json"), *home.glob("*.py")]
    for file in files:
        if file.is_file() and file.is_relative_to(home) and ".." not in file.relative_to(home).parts:
            copy = folder / file.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return replace(artifact, files={role: folder / file.name for role, file in artifact.files.items()})


def load_reference(source: SourceModel, side: ReferenceSide, weights: tuple[Path, ...]) -> ReferenceModel:
    """Load a reference side. This runs in its worker. `weights` are the graphs whose weights an exact twin holds."""
    # PyTorch takes fresh pages for each large tensor. With small pages, a long prompt spends a quarter of its time so.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    checkpoint = source.checkpoint
    if side.without_adapter:
        assert checkpoint.adapter
        checkpoint = checkpoint.adapter.base
    else:
        # Only an exact twin has its adapter merged, since an artifact's weights must find their places in it.
        checkpoint = replace(checkpoint, unmerged=not side.exact_weights)
    return replace(source, checkpoint=checkpoint).reference(side.rounding, side.taps, weights)


def read_twin_fit(exact_twin: ReferenceModel) -> TwinFit:
    """Return how a reference that has been given an artifact's weights would have to round activations."""
    loaded = exact_twin.twin_load
    assert loaded
    return TwinFit(loaded.activations if loaded.share == 1 else None, "fp16" if loaded.half else "fp32")


def load_reference_on_gpu(
    source: SourceModel, side: ReferenceSide, weights: tuple[Path, ...], device: str = "cuda"
) -> ReferenceModel:
    """Load a reference side onto the GPU, or raise a GateError that says why not. This runs in a new interpreter."""
    from exportgate.models.pytorch.on_gpu import move, require_room_on_gpu

    if device == "cuda":
        require_room_on_gpu(source.facts.parameters.total)
    reference = load_reference(source, side, weights)
    # A twin's rounding magnifies the last bit, so it may rightly answer otherwise on the two.
    probe = probe_maker(source.facts, source.facts.limits).smallest() if side == REFERENCE else None
    move(reference, device, probe)
    return reference


def _load_artifact(artifact: Artifact, source: SourceModel) -> GraphModel:
    """Load each of the artifact's graphs in its runtime. This runs in its worker."""
    sessions = {}
    taps = {}
    for role, file in artifact.files.items():
        try:
            sessions[role] = artifact.runtime.load(file, artifact.loading)
        except Exception as error:
            reason = "; ".join(artifact.graphs[role].problems) or summarise(error)
            raise CannotLoad(f"The runtime cannot load {file.name}: {reason}") from None
        if artifact.loading.taps:
            outputs = artifact.module_outputs(role, source.facts)
            taps[role] = {f"module {module}": value for module, value in outputs.items()}
    return source.graph_model(sessions, artifact.wiring, taps)
