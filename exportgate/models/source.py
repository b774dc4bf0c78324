"""A checkpoint with its task and its facts: all that a worker needs to ask it, or an artifact of it, a probe.

Collection imports this file, so whatever needs torch is imported where it is used.
"""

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
from exportgate.models.graph.loaded_graphs import Taps
from exportgate.models.graph.model import GraphModel
from exportgate.models.graph.wiring import Wiring, wire
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import TextItem
from exportgate.pipelines.pipeline import PROBABILITIES
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.runtimes.base import Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import settings_in_use
from exportgate.tasks.base import Task
from exportgate.tasks.graders.base import Grader
from exportgate.tasks.modalities.media import has_processor

if TYPE_CHECKING:
    from exportgate.models.pytorch.reference import ReferenceModel


@dataclass(frozen=True)
class SourceModel:
    """The model that is exported, before it is loaded. It is small enough to send to any worker."""

    task: Task
    checkpoint: Checkpoint
    facts: Facts
    # The file or folder of the user's own inputs.
    inputs: Path | None = None

    def __post_init__(self) -> None:
        # One task's name may cover several kinds of model, as for speech. The checkpoint says which this is.
        object.__setattr__(self, "task", self.task.suiting(self.checkpoint))

    @property
    def is_recorded(self) -> bool:
        """Whether there is only a recording of its answers, and no weights to load."""
        return self.checkpoint.is_recorded

    @property
    def is_streamed(self) -> bool:
        """Whether some of its weights stay on the disk when it is loaded, and are read again in each pass."""
        return self.checkpoint.spill is not None

    @property
    def has_experts(self) -> bool:
        """Whether it has mixture-of-experts layers. Each architecture has its own name for how many there are."""
        return any("expert" in name for name in settings_in_use(self.checkpoint.folder))

    @property
    def is_moe(self) -> bool:
        """Whether it routes by a top-k, so that rounding can tip a near-tie and change its answer.

        That covers mixtures of experts, and also sparse attention that picks which keys to attend to.
        """
        settings = settings_in_use(self.checkpoint.folder)
        picks_keys = any("index_topk" in name or "indexer_budget" in name for name in settings)
        return self.has_experts or picks_keys

    def grader(self) -> Grader | None:
        """Return what scores its answers to the user's inputs, if there are any and its task has such a score."""
        return self.task.head.grader(self.facts, self.checkpoint) if self.facts.samples.own else None

    def wire(self, graphs: Mapping[str, Graph], names: Mapping[str, str], folder: Path | None) -> Wiring:
        """Return how to feed the graphs of an export of this model. `names` is the user's map from our names to theirs.

        The export is served with the end tokens and the processor in its own `folder`, where that has them.
        """
        pipeline = self.task.pipeline
        stop_ids = end_tokens(folder) if folder and pipeline.decoder else None
        processor_folder = folder if folder and has_processor(folder) else None
        return wire(pipeline, graphs, self.facts, names, processor_folder, stop_ids)

    def graph_model(self, sessions: Mapping[str, Session], wiring: Wiring, taps: Taps | None = None) -> GraphModel:
        """Return the Model of an export's loaded graphs, which are given by role."""
        return GraphModel(
            sessions=sessions,
            wiring=wiring,
            facts=self.facts,
            prepare=self.feeds,
            spell=self._detokenize,
            taps=taps or {},
            tell=partial(self.task.head.tell, self.facts, self.checkpoint),
        )

    def reference(
        self, rounding: Rounding = EXACT, taps: bool = False, weights: Sequence[Path] = ()
    ) -> "ReferenceModel":
        """Load the source in eager PyTorch. With a `rounding`, or the quantised `weights` of some graphs, it is a twin.

        With `taps`, its traces have its modules' outputs.
        """
        from exportgate.audit.weights.exact_twin import load_exact_weights
        from exportgate.models.pytorch.loading import load_model
        from exportgate.models.pytorch.reference import ReferenceModel
        from exportgate.models.pytorch.twin import apply_rounding

        model = load_model(self.task, self.checkpoint, whole=True)
        twin_load = load_exact_weights(model, weights) if weights else None
        return ReferenceModel(self, apply_rounding(model, rounding, bool(self.facts.module)), taps, twin_load)

    def eager_model(self, model: Any, taps: bool = False) -> GraphModel:
        """Return a PyTorch model that has been loaded from the checkpoint, as a GraphModel of one graph."""
        from exportgate.models.pytorch.eager import eager_graph
        from exportgate.models.pytorch.rows_alone import eager_session

        pipeline = self.task.pipeline
        other_outputs: Sequence[str] = [PROBABILITIES]
        if self.facts.encoder and not pipeline.decoder:
            other_outputs = self.facts.encoder.other_outputs
        wiring = self.wire({"model": eager_graph(pipeline, model, other_outputs, self.facts.decoder)}, {}, None)
        derived_outputs = self.task.head.derived_outputs(self.checkpoint.folder)
        session = eager_session(pipeline, model, taps, derived_outputs, self.facts.decoder)
        return replace(self.graph_model({"model": session}, wiring), is_reference=True)

    def probe(self, ids: Sequence[int]) -> Probe:
        """Return a user's own token ids as a probe that keeps all its logits."""
        name = "your own ids"
        tokens = tuple(int(token) for token in ids)
        if self.facts.encoder is None:
            return Probe(name, plan=TokenPlan.of(tokens, keep=len(tokens)))
        if not self.facts.encoder.reads_tokens or self.task.pipeline.stages[0].per_position:
            raise NotApplicable(f"a model for {self.task.name} does not go straight from token ids to logits")
        return Probe(name, (TextItem(name, tokens),))

    def feeds(self, probe: Probe, processor_folder: Path | None = None) -> dict[str, Array]:
        """Return an encoder's inputs for a probe, by the processor in a folder or else by the source's."""
        checkpoint = replace(self.checkpoint, folder=processor_folder or self.checkpoint.folder)
        return self.task.modality.feeds(probe, checkpoint, self.inputs, self.facts.pad_id)

    def _detokenize(self, ids: Sequence[int]) -> str:
        from exportgate.sources.pretrained import words

        return words(self.checkpoint, ids)
