"""A sentence-transformers model against a baseline that was saved before exports had `sentence_embedding`.

Such a baseline knows the pooled states of texts with no prompt, so the cell is measured in that way again.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

from exportgate.assertions.upgrade import Upgrade
from exportgate.cells.embeddings import modules_of
from exportgate.cells.prepared_model import studied_as
from exportgate.cells.run import CellRun
from exportgate.parity.evidence import Evidence, Findings
from exportgate.pipelines.probe import Probe
from exportgate.tasks.heads.sentence_embedding import EarlierEmbedding
from exportgate.tasks.heads.sentence_modules import OUTPUT, SentenceModules
from exportgate.tasks.modalities.text import Text

# What the nodes of one pooling or layer may add to a graph.
_NODE_BYTES = 4096


def upgrade_of(run: CellRun, evidence: Evidence) -> Upgrade:
    modules = "embedding" not in (run.cell.recorded or {})["provenance"] and modules_of(run.model.source)
    return _Earlier(run, evidence, modules) if modules else Upgrade(run, evidence)


class _Earlier(Upgrade):
    def __init__(self, run: CellRun, evidence: Evidence, modules: SentenceModules) -> None:
        # The copy shares both sides with the cell, and makes its own probes and scores.
        run.reference, run.runner, run.weights  # noqa: B018
        earlier, task = copy.copy(run), replace(run.model.source.task, modality=Text(), head=EarlierEmbedding())
        vars(earlier)["model"] = studied_as(task, run.model, run.run_config.store, run.launcher)
        for part in ("probes", "answers", "closest"):
            vars(earlier).pop(part, None)
        super().__init__(earlier, evidence)
        self._modules = modules
        if run.artifact.own and OUTPUT in run.artifact.wiring.other_outputs:
            weights = run.model.source.facts.parameters.needed - earlier.model.source.facts.parameters.needed
            before, added = self._old["artifact"], 4 * weights + _NODE_BYTES * len(modules.poolings + modules.later)
            self._old = {**self._old, "artifact": {**before, "bytes": before["bytes"] + added}}

    def signature_changes(self) -> Findings:
        found = super().signature_changes()
        return replace(found, problems=[each for each in found.problems if f"have gained {OUTPUT} " not in each])

    def assert_drift_within_budget(self, probes: Sequence[Probe]) -> None:
        modules = self._modules
        plain = modules.poolings in (("cls",), ("lasttoken",), ("max",), ("mean",))
        if not plain or modules.prompt or any(kind != "Normalize" for _, kind in modules.later):
            self._unseen(f"on {OUTPUT}", "only pooled states, with no prompt or Dense layer")
        super().assert_drift_within_budget(self._run.probes.watched)
