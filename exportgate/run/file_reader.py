"""Does the requests of `plan/readings.py`, each in a worker. What loads the checkpoint is kept in the store."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from exportgate.audit.weights.adapter_share import AdapterShares, adapter_shares
from exportgate.audit.weights.weight_audit import WeightAudit, WeightCoverage, audit_weights
from exportgate.core.digests import code_digest
from exportgate.core.errors import GateError, NotRecorded
from exportgate.core.findings import Findings
from exportgate.core.limits import Limits
from exportgate.core.precision import Rounding
from exportgate.models.clients import openvino_genai
from exportgate.models.clients.interpreters import releases
from exportgate.models.source import SourceModel
from exportgate.pipelines.items import Item
from exportgate.plan import readings
from exportgate.plan.readings import Reading, Tokenized, TwinFit
from exportgate.plan.sides import EXACT_TWIN
from exportgate.probes.further_inputs import further_inputs
from exportgate.probes.judging_reader import JudgingText, read_judging_texts, spelled
from exportgate.run.building import calibration_digest
from exportgate.run.drawing import draw_probes
from exportgate.run.folder_settings import compare_engine_files, compare_loader_files, read_settings
from exportgate.run.loaded_models import LoadedModels, read_twin_fit
from exportgate.run.opening import open_layout
from exportgate.run.prepared_model import remembered
from exportgate.run.serving_libraries import launcher_for
from exportgate.run.steps import Export
from exportgate.run.weight_studies import account_for_weights, try_accused_weights
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.quantised.declared import UnpackingError

T = TypeVar("T")


class FileReader:
    """Answers the requests that need no loaded side."""

    def __init__(self, export: Export, models: LoadedModels) -> None:
        """The cell's loaded `models` make room before the checkpoint is loaded."""
        self._export = export
        self._models = models
        self._launcher = export.context.launcher
        self._source = export.model.source
        self._graphs = tuple(export.artifact.files.values())
        # The entries of the store that it has used.
        self.needs: list[str] = []

    def read(self, request: Reading[Any]) -> object:
        """Return a reading's result."""
        export, source, launcher = self._export, self._source, self._launcher
        match request:
            case readings.AuditWeights():
                return self._audit_weights()
            case readings.FindAdapter():
                return self._find_adapter()
            case readings.AccountForWeights():
                return self._account_for_weights(request)
            case readings.TryAccusedWeights():
                self._models.make_room()
                return launcher.run(
                    "trying the weights that differ", try_accused_weights, source, request, self._graphs
                )
            case readings.FitExactTwin():
                return self._fit_exact_twin()
            case readings.PredictCosts(rounding):
                return self._predict_costs(rounding)
            case readings.ReadSettings(folder, aspects):
                return read_settings(export, folder, aspects)
            case readings.CompareLoaderFiles(folder):
                return launcher.run("reading the config", compare_loader_files, source, folder)
            case readings.CompareEngineFiles(folder):
                limits = export.artifact.limits
                return launcher.run("reading the engines' settings", compare_engine_files, source, folder, limits)
            case readings.CompareHeldSettings(part):
                held = part, self._graphs[0], source, export.artifact.limits
                return launcher.run(f"reading the file's {part} settings", _compare_held_settings, *held)
            case readings.OpenLayout(layout):
                return open_layout(export.artifact, export.artifact.extra.layouts[layout], source, launcher).limits
            case readings.RunSourceTokenizer(texts):
                return launcher.run("reading the tokenizer", _run_source_tokenizer, source.checkpoint, texts)
            case readings.RunConvertedTokenizer():
                return self._run_converted_tokenizer(request)
            case readings.Spell(rows):
                return launcher.run("spelling tokens", spelled, source.checkpoint, rows)
            case readings.ReadJudgingTexts():
                arguments = source.checkpoint, source.facts.decoder
                return self._inputs_to_score("texts", tuple[JudgingText, ...], read_judging_texts, *arguments)
            case readings.MakeFurtherInputs():
                return self._inputs_to_score("inputs", tuple[Item, ...], further_inputs, source)
            case readings.MakeFarProbesWithoutGaps():
                traits = replace(export.artifact.traits, takes_positions=False)
                return draw_probes(export.context, export.model, export.artifact.limits, traits).among(["far"])
            case readings.ClientReleases(name):
                return releases(next(client for client in export.context.cell.clients if client.name == name))
        raise TypeError(f"Nothing reads a {type(request).__name__}.")

    def _audit_weights(self) -> WeightAudit:
        if self._source.is_recorded:
            raise NotRecorded("its weights, since a recording has none to hold them against")
        artifact, checkpoint = self._export.artifact, self._source.checkpoint
        doing = "reading the weights"
        if artifact.keeps_tensor_names:
            return self._launcher.run(doing, _audit_by_name, checkpoint, self._graphs[0].parent)
        if artifact.runtime.is_gguf:
            return self._launcher.run(doing, _audit_gguf, checkpoint, self._graphs[0])
        return self._launcher.run(doing, audit_weights, checkpoint, self._graphs)

    def _find_adapter(self) -> AdapterShares | None:
        checkpoint = self._source.checkpoint
        # An audit by name holds every matrix against the merged one.
        if checkpoint.adapter is None or self._export.artifact.keeps_tensor_names:
            return None
        base = checkpoint.adapter.base
        return self._launcher.run("looking for the adapter", adapter_shares, checkpoint, base, self._graphs)

    def _account_for_weights(self, request: readings.AccountForWeights) -> WeightCoverage:
        inputs = {"files": self._export.files_digest, "probes": [probe.digest() for probe in request.probes]}
        work = partial(account_for_weights, self._source, request.probes, self._graphs)
        return self._remembered("coverage", WeightCoverage, inputs, "accounting for the weights", work)

    def _fit_exact_twin(self) -> TwinFit:
        def load_and_ask() -> TwinFit:
            # The twin stays loaded, since the planned round asks it next.
            return self._models.worker(EXACT_TWIN).call("reading the exact twin", read_twin_fit)

        return self._from_store("twin", TwinFit, {"files": self._export.files_digest}, read_twin_fit, load_and_ask)

    def _predict_costs(self, rounding: Rounding) -> Mapping[str, float]:
        model = self._export.model
        inputs = {"rounding": asdict(rounding), "inputs": [calibration_digest(model), model.inputs_digest]}
        work = partial(_predicted_costs, self._source, model.entry.calibration, rounding)
        return self._remembered("costs", dict[str, float], inputs, "measuring each module's share of the loss", work)

    def _inputs_to_score(self, name: str, kind: type[T], make: Callable[..., T], *arguments: object) -> T:
        """Return the inputs that `make` gives for the arguments. The store keeps them under `name`."""
        task = self._source.task
        made_as = [type(task.modality).__name__, type(task.head).__name__]
        inputs = {"inputs": self._export.model.inputs_digest, "as": made_as}
        return self._remembered(name, kind, inputs, f"reading the {name} to score", partial(make, *arguments))

    def _run_converted_tokenizer(self, request: readings.RunConvertedTokenizer) -> Tokenized | None:
        """Return what the artifact's OpenVINO tokenizer and detokenizer give, or None without openvino-genai.

        Only that client's interpreter has the operators of those two graphs.
        """
        try:
            launcher = launcher_for(openvino_genai.CLIENT, self._launcher)
        except GateError:
            return None
        folder, rows = self._export.artifact.extra.tokenizers, [list(row) for row in request.rows]
        found = launcher.run(
            "running the converted tokenizer", openvino_genai.run_tokenizers, folder, request.texts, rows
        )
        return Tokenized(*found)

    def _remembered(self, name: str, kind: type[T], inputs: Mapping[str, object], doing: str, work: partial[T]) -> T:
        """Return what some work gives. It is done in a worker, unless the store has it for this model and `inputs`."""

        def in_a_worker() -> T:
            self._models.make_room()
            return self._launcher.run(doing, work)

        return self._from_store(name, kind, inputs, work.func, in_a_worker)

    def _from_store(
        self, name: str, kind: type[T], inputs: Mapping[str, object], code_of: Callable[..., T], make: Callable[[], T]
    ) -> T:
        """Return what `make` gives, unless the store has it for this model, `inputs` and the code of a function."""
        model = self._export.model
        code = code_digest(Path(inspect.getfile(code_of)))
        recipe = {**model.identity, "code": [model.code, code], **inputs}
        return remembered(self._export.context.store, name, kind, recipe, make, self.needs)


def _audit_by_name(checkpoint: Checkpoint, folder: Path) -> WeightAudit:
    from exportgate.audit.weights.by_name import audit_by_name

    try:
        return audit_by_name(checkpoint, folder)
    except UnpackingError as cause:
        raise GateError(f"Its weights cannot be unpacked: {cause}.") from None


def _audit_gguf(checkpoint: Checkpoint, file: Path) -> WeightAudit:
    from exportgate.audit.weights.gguf_layout import audit_gguf

    return audit_gguf(checkpoint, file)


def _compare_held_settings(part: str, file: Path, source: SourceModel, limits: Limits) -> Findings:
    from exportgate.run.gguf_settings import compare_held_settings

    return compare_held_settings(part, file, source, limits)


def _predicted_costs(source: SourceModel, calibration: Path | None, rounding: Rounding) -> dict[str, float]:
    from exportgate.make.quantising.blame import predicted_costs

    return predicted_costs(source, calibration, rounding)


def _run_source_tokenizer(checkpoint: Checkpoint, texts: tuple[str, ...]) -> Tokenized:
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    rows = [tokenizer(text)["input_ids"] for text in texts]
    return Tokenized(rows, [tokenizer.decode(row, skip_special_tokens=True) for row in rows])
