"""The `Task` of each kind. PyTorch is imported only by what runs in a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exportgate.core.errors import NotApplicable
from exportgate.core.limits import Limits
from exportgate.core.precision import Rounding
from exportgate.graphs.signature import Graph
from exportgate.runtimes.base import Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import Probes, Task
from exportgate.tasks.encoding import scoring, wiring
from exportgate.tasks.encoding.driver import Driver
from exportgate.tasks.encoding.facts import Facts, Item
from exportgate.tasks.encoding.feeding import processor_behaviour
from exportgate.tasks.encoding.kinds import KINDS, Kind
from exportgate.tasks.encoding.probe import Probe, pattern
from exportgate.tasks.encoding.probes import make_probes, typical
from exportgate.tasks.settings import generation_behaviour, tokenizer_behaviour
from exportgate.timing.workload import Workload

if TYPE_CHECKING:
    from exportgate.graphs.tracing import Traceable


@dataclass(frozen=True)
class _Encoding:
    kind: Kind

    GRAPH_CODE = "exportgate.tasks.encoding.traceable"
    LIBRARIES = ("pillow", "soundfile", "soxr")
    drive = Driver
    facts = staticmethod(Facts.read)
    fingerprint = staticmethod(scoring.fingerprint)
    score = staticmethod(scoring.score)
    typical = staticmethod(typical)
    wire = staticmethod(wiring.wire)

    @property
    def BUDGETS(self) -> dict[str, bool]:
        if self.kind.head == "none":
            return {"min_cosine": True, "min_neighbours": True}
        rate = self.kind.error_rate
        return {"max_kl": not rate, "min_top1": not rate, **({f"max_{rate}": True} if rate else {})}

    def study(self, checkpoint: Checkpoint, inputs: Path | None) -> Mapping[str, Any]:
        from exportgate.tasks.encoding.study import study

        return asdict(study(self.kind, checkpoint, inputs))

    def load_model(self, checkpoint: Checkpoint) -> Any:
        from exportgate.tasks.encoding.calling import load_model

        return load_model(self.kind, checkpoint)

    def traceables(self, model: Any, options: Mapping[str, Any]) -> "dict[str, Traceable]":
        from exportgate.tasks.encoding.traceable import traceables

        return traceables(self.kind, model, options)

    def eager(self, model: Any, taps: bool = False) -> tuple[Graph, Session]:
        from exportgate.tasks.encoding.eager import as_graph

        return as_graph(self.kind, model, taps)

    def reference(self, checkpoint: Checkpoint, facts: Facts, rounding: Rounding, taps: bool) -> Driver:
        from exportgate.parity.twin import apply_rounding

        graph, session = self.eager(apply_rounding(self.load_model(checkpoint), rounding), taps)
        return Driver({"model": session}, wiring.wire({"model": graph}, facts, {}, None), facts, {})

    def layout(self, folder: Path, suffix: str) -> dict[str, Path]:
        return wiring.layout(self.kind, folder, suffix)

    def probes(self, facts: Facts, limits: Limits, options: Mapping[str, Any], length: int, seed: int) -> Probes:
        return make_probes(facts, limits, length, seed)

    def probe(self, content: Sequence[int]) -> Probe:
        if self.kind.reads != "text" or self.kind.head != "classifier":
            raise NotApplicable(f"a model for {self.kind.name} does not go straight from token ids to logits")
        return Probe("your own ids", (Item("your own ids", tuple(map(int, content))),))

    def at_context(self, workload: Workload, tokens: int) -> Workload | None:
        if self.kind.head == "decoder":
            return replace(workload, said=tokens)
        return replace(workload, prompt_tokens=tokens) if self.kind.reads == "text" else None

    def broken_promises(self, wired: Any, facts: Facts, options: Mapping[str, Any]) -> list[str]:
        return list(wiring.broken_promises(wired, facts, options))

    def behaviour(self, aspect: str, folder: Path, trust_remote_code: bool) -> dict[str, Any] | None:
        if aspect == "generation":
            return generation_behaviour(folder) if self.kind.head == "decoder" else None
        if aspect == "tokenizer":
            return tokenizer_behaviour(folder, trust_remote_code)
        from exportgate.tasks.encoding.study import built_in

        return processor_behaviour(self.kind, folder, trust_remote_code, built_in(self.kind)[:2])

    def pattern(self, probe: Probe, facts: Facts, depends_on_content: bool) -> list[str]:
        return pattern(probe, self.kind.head == "decoder", depends_on_content)


TASKS: dict[str, Task] = {name: _Encoding(kind) for name, kind in KINDS.items()}
