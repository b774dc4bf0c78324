"""A checkpoint with its task and its facts: all that a worker needs to ask it, or an artifact of it, a probe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exportgate.audit.settings import end_tokens
from exportgate.core.arrays import Array
from exportgate.core.errors import NotApplicable
from exportgate.core.precision import EXACT, Rounding
from exportgate.graphs.signature import Graph
from exportgate.models.graph.model import GraphModel, Taps
from exportgate.models.graph.wiring import Wiring, wire
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import TextItem
from exportgate.pipelines.pipeline import PROBABILITIES
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.runtimes.base import Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Task
from exportgate.tasks.modalities.media import has_processor

if TYPE_CHECKING:
    from exportgate.models.pytorch.reference import ReferenceModel


@dataclass(frozen=True)
class SourceModel:
    task: Task
    checkpoint: Checkpoint
    facts: Facts
    # The user's own.
    inputs: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "task", self.task.suiting(self.checkpoint))

    @property
    def has_experts(self) -> bool:
        return self._config_has(b"expert")

    @property
    def is_moe(self) -> bool:
        """Whether it takes the best few of some scores: experts, or keys to attend to."""
        return self.has_experts or self._config_has(b"index_topk") or self._config_has(b"indexer_budget")

    def wire(self, graphs: Mapping[str, Graph], names: Mapping[str, str], folder: Path | None) -> Wiring:
        """An artifact is served with the end tokens and the processor in its own `folder`, where that has them."""
        stop_ids = end_tokens(folder) if folder and self.task.pipeline.decoder else None
        own = folder if folder and has_processor(folder) else None
        return wire(self.task.pipeline, graphs, self.facts, names, own, stop_ids)

    def graph_model(self, sessions: Mapping[str, Session], wiring: Wiring, taps: Taps | None = None) -> GraphModel:
        tell = partial(self.task.head.tell, self.facts, self.checkpoint)
        return GraphModel(sessions, wiring, self.facts, self._feeds, self._spell, taps or {}, tell=tell)

    def reference(
        self, rounding: Rounding = EXACT, taps: bool = False, weights: Sequence[Path] = ()
    ) -> "ReferenceModel":
        """Load the source in eager PyTorch. With a `rounding`, or the quantised `weights` of some graphs, a twin."""
        from exportgate.audit.weights.exact_twin import load_exact_weights
        from exportgate.models.pytorch.loading import load_model
        from exportgate.models.pytorch.reference import ReferenceModel
        from exportgate.models.pytorch.twin import apply_rounding

        model = load_model(self.task, self.checkpoint, whole=True)
        if weights:
            load_exact_weights(model, weights)
        return ReferenceModel(self, apply_rounding(model, rounding), taps)

    def eager_model(self, model: Any, taps: bool = False) -> GraphModel:
        """Return the loop around a model that has been loaded from the checkpoint."""
        from exportgate.models.pytorch.eager import eager_graph
        from exportgate.models.pytorch.rows_alone import eager_session

        pipeline = self.task.pipeline
        others = [PROBABILITIES] if pipeline.decoder or not self.facts.encoder else self.facts.encoder.other_outputs
        wiring = self.wire({"model": eager_graph(pipeline, model, others)}, {}, None)
        session = eager_session(pipeline, model, taps, self.task.head.derived_outputs(self.checkpoint.folder))
        return replace(self.graph_model({"model": session}, wiring), is_reference=True)

    def probe(self, ids: Sequence[int]) -> Probe:
        """A user's own token ids, as a probe that keeps all its logits."""
        name, tokens, encoder = "your own ids", tuple(map(int, ids)), self.facts.encoder
        if encoder is None:
            return Probe(name, plan=TokenPlan.of(tokens, keep=len(tokens)))
        if not encoder.reads_tokens or self.task.pipeline.stages[0].per_position:
            raise NotApplicable(f"a model for {self.task.name} does not go straight from token ids to logits")
        return Probe(name, (TextItem(name, tokens),))

    def _config_has(self, word: bytes) -> bool:
        config = self.checkpoint.folder / "config.json"
        return config.is_file() and word in config.read_bytes()

    def _feeds(self, probe: Probe, folder: Path | None) -> dict[str, Array]:
        checkpoint = replace(self.checkpoint, folder=folder or self.checkpoint.folder)
        return self.task.modality.feeds(probe, checkpoint, self.inputs, self.facts.pad_id)

    def _spell(self, ids: Sequence[int]) -> str:
        from exportgate.sources.pretrained import words

        return words(self.checkpoint, ids)
