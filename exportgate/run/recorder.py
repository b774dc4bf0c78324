"""`exportgate record`: asks the source all that the checks may ask of it, and writes that to one file."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec

from exportgate.core import libraries
from exportgate.core.errors import GateError, NotApplicable, WorkerLost
from exportgate.inputs.folders import list_files
from exportgate.inputs.image_questions import named_images
from exportgate.matrix.budget_keys import TASKS_OF_ENDPOINTS
from exportgate.matrix.schema import ModelEntry
from exportgate.metrics.comparison import require_responsive
from exportgate.plan.claims import Claim
from exportgate.plan.planning import StoredRequest
from exportgate.plan.request import AnyRequest
from exportgate.plan.sides import REFERENCE
from exportgate.probes.script import Script
from exportgate.run.connecting import script_for
from exportgate.run.loaded_models import load_reference, load_reference_on_gpu
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.recorded_answers import write_answers
from exportgate.run.recorded_requests import Wanted, requests_of_artifacts, requests_of_servers, requests_with_mistakes
from exportgate.run.steps import CellContext
from exportgate.run.stored_answers import StoredAnswers
from exportgate.sources import recording_file
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.recording_file import Header
from exportgate.workers.worker import Worker


def record(context: CellContext, claims: Mapping[str, Claim], output: Path, gpu: bool) -> Header:
    """Write the recording of a context's model for these claims, and return its header."""
    model = context.run_config.prepared(context.cell.model, context.launcher)
    source = model.source
    with tempfile.TemporaryDirectory(dir=context.store.area("drafts")) as draft:
        folder = Path(draft)
        context.launcher.run("copying the settings", _copy_settings, source.checkpoint, folder / recording_file.SOURCE)
        if source.inputs:
            _copy_inputs(source.inputs, folder / recording_file.INPUTS)
        (folder / recording_file.FACTS).write_bytes(msgspec.json.encode(source.facts))

        wanted = requests_of_artifacts(context, model, claims)
        if script := _script(context, model):
            (folder / recording_file.SCRIPT).write_bytes(msgspec.json.encode(script))
            wanted.requests += requests_of_servers(script, source.facts)
        results = _answered(context, model, wanted, script, gpu)
        write_answers(folder / recording_file.ANSWERS, source.facts, results, wanted.whole_logits)

        header = _header(model, gpu)
        context.launcher.tell(f"writing {output.name}")
        recording_file.pack(folder, header, output)
    return header


def recorded_name(model: ModelEntry) -> str:
    """Return what a recording calls its source: the hub id, or the folder's own name."""
    return model.source.hub_id or model.name


def _script(context: CellContext, model: PreparedModel) -> Script | None:
    """Return the prompts for a server, or None for a model that no server could be checked against."""
    if model.source.task.name not in TASKS_OF_ENDPOINTS:
        return None
    try:
        return context.launcher.run("writing the prompts", script_for, model.source, model.entry.probe_length)
    except WorkerLost:
        raise
    except GateError as error:
        context.launcher.tell(f"it will not serve for --endpoint. {error}")
        return None


def _answered(
    context: CellContext, model: PreparedModel, wanted: Wanted, script: Script | None, gpu: bool
) -> Iterator[tuple[StoredRequest, object]]:
    """Yield each request with the source's answer, one at a time, since together they may be larger than memory."""
    stored = StoredAnswers(context, model, files_digest=None)
    source, load = model.source, load_reference_on_gpu if gpu else load_reference
    worker = Worker(replace(context.launcher, fresh=gpu))
    requests = list(dict.fromkeys(wanted.requests))
    with closing(worker.hold("loading the source", load, source, REFERENCE, ())):
        errors = _without_failures(stored.fill(worker, requests))
        require_responsive(stored.read(wanted.natural))
        if script and (with_mistakes := requests_with_mistakes(script, source, stored.read)):
            _without_failures(stored.fill(worker, with_mistakes))
            requests += with_mistakes
    for request in requests:
        if request not in errors:
            yield request, stored.read(request)


def _without_failures(errors: dict[AnyRequest, Exception]) -> dict[AnyRequest, Exception]:
    """Return the errors of the tentative probes that the source refuses, and raise any other."""
    for error in errors.values():
        if not isinstance(error, NotApplicable):
            raise error
    return errors


def _header(model: PreparedModel, gpu: bool) -> Header:
    source, checkpoint = model.source, model.source.checkpoint
    return Header(
        source=recorded_name(model.entry),
        revision=checkpoint.commit,
        task=source.task.name,
        digest=checkpoint.digest,
        parts=dict(checkpoint.parts),
        inputs=source.inputs.name if source.inputs else None,
        inputs_digest=model.inputs_digest,
        probe_length=model.entry.probe_length,
        libraries=libraries.versions(libraries.CORE),
        device="gpu" if gpu else "cpu",
    )


def _copy_settings(checkpoint: Checkpoint, folder: Path) -> None:
    """Copy the files that go beside an export: no weights, and nothing that only lies in the checkpoint's folder.

    This runs in a worker. The small layers of sentence-transformers count as settings, and are copied as safetensors.
    """
    import safetensors.torch
    import torch

    from exportgate.sources.pretrained import copy_companions

    folder.mkdir()
    copy_companions(checkpoint, folder)
    for pickled in folder.glob("*/pytorch_model.bin"):
        safetensors.torch.save_file(
            torch.load(pickled, "cpu", weights_only=True), pickled.with_name("model.safetensors")
        )
        pickled.unlink()


def _copy_inputs(inputs: Path, folder: Path) -> None:
    """Copy the user's file or folder of inputs into a folder, with any images that its rows name."""
    places = {file: file.relative_to(inputs.parent) for file in list_files(inputs).files}
    for name, image in named_images(inputs).items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise GateError(f"{inputs} names the image {name}, which lies outside its folder. Move the image there.")
        places[image] = image.relative_to(inputs.parent)
    for file, place in places.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / place)
