"""A user's module with its facts: all that a worker needs to ask it, or an export of it, a probe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from exportgate.core.arrays import Array
from exportgate.core.errors import NotApplicable
from exportgate.graphs.signature import Graph, Port
from exportgate.inputs.arrays import read_arrays
from exportgate.models.graph.loaded_graphs import Taps
from exportgate.models.graph.wiring import Wiring
from exportgate.models.module.model import ModuleModel
from exportgate.models.module.wiring import wire_module
from exportgate.models.source import SourceModel
from exportgate.pipelines.module_facts import ModuleFacts
from exportgate.pipelines.module_feeds import probe_feeds
from exportgate.pipelines.probe import Probe
from exportgate.runtimes.base import Session


@dataclass(frozen=True)
class ModuleSource(SourceModel):
    """The source of the task `tensors`. It has one graph, and no tokenizer or processor."""

    @property
    def module(self) -> ModuleFacts:
        assert self.facts.module
        return self.facts.module

    def wire(self, graphs: Mapping[str, Graph], names: Mapping[str, str], folder: Path | None) -> Wiring:
        return Wiring(encoder=None, decoder=None, folder=None, module=wire_module(graphs["model"], self.module, names))

    def graph_model(self, sessions: Mapping[str, Session], wiring: Wiring, taps: Taps | None = None) -> ModuleModel:
        return ModuleModel(sessions, wiring, self.facts, self.feeds, self._detokenize, taps or {})

    def eager_model(self, model: Any, taps: bool = False) -> ModuleModel:
        from exportgate.models.module.eager import ModuleSession

        inputs = {name: Port(tensor.dtype, ()) for name, tensor in self.module.inputs.items()}
        outputs = {name: Port(tensor.dtype, ()) for name, tensor in self.module.outputs.items()}
        wiring = self.wire({"model": Graph(inputs, outputs, files=())}, {}, None)
        return replace(self.graph_model({"model": ModuleSession(model, inputs, taps)}, wiring), is_reference=True)

    def probe(self, ids: Sequence[int]) -> Probe:
        raise NotApplicable("a module of your own does not go from token ids to logits")

    def feeds(self, probe: Probe, processor_folder: Path | None = None) -> dict[str, Array]:
        assert self.inputs
        return probe_feeds(read_arrays(self.inputs), self.module, probe)
