"""A model of which there is only a recording: its checkpoint has every file but the weights."""

from pathlib import Path

import msgspec

from exportgate.core import libraries
from exportgate.core.digests import code_digest, file_digest
from exportgate.core.errors import GateError
from exportgate.matrix.schema import ModelEntry
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.facts_json import from_json
from exportgate.probes.script import Script
from exportgate.run.prepared_model import PreparedModel, Recording
from exportgate.sources import recording_file
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.recording_file import DAMAGE, damaged, read_header, unpack
from exportgate.store.objects import Store
from exportgate.tasks import TASKS
from exportgate.workers.worker import WorkerLauncher


def prepare_recorded(entry: ModelEntry, store: Store, launcher: WorkerLauncher) -> PreparedModel:
    """Unpack a model's recording into the store, unless it is there, and return the model that it stands for."""
    file = entry.source.recording
    assert file
    header = read_header(file)
    digest = file_digest(file)
    unpacked = store.obtain({"recording": digest}, lambda folder: unpack(file, folder), launcher.tell)
    folder = unpacked.path
    try:
        task = TASKS[header.task]
        facts = from_json(msgspec.json.decode((folder / recording_file.FACTS).read_bytes()), Facts)
    except (*DAMAGE, OSError, TypeError) as error:
        raise damaged(file, error) from None

    checkpoint = Checkpoint(
        folder=folder / recording_file.SOURCE,
        digest=header.digest,
        commit=header.revision,
        parts=tuple(header.parts.items()),
        is_recorded=True,
    )
    inputs = folder / recording_file.INPUTS / Path(header.inputs).name if header.inputs else None
    identity = {
        "checkpoint": [header.digest, digest],
        "trust_remote_code": False,
        "libraries": libraries.versions(libraries.CORE),
        "task": task.name,
    }
    return PreparedModel(
        entry=entry,
        source=SourceModel(task, checkpoint, facts, inputs),
        identity=identity,
        code=code_digest(Path(__file__)),
        inputs_digest=header.inputs_digest,
        needs=(f"objects/{unpacked.key}",),
        recording=Recording(file, folder),
    )


def recorded_script(recording: Recording) -> Script:
    """Return the prompts for a server that a recording has the source's answers to."""
    path = recording.folder / recording_file.SCRIPT
    if not path.exists():
        cure = "Check the server with --model, which says why."
        raise GateError(f"{recording.file} has no prompts for a server, since its source could take none. {cure}")
    try:
        return msgspec.json.decode(path.read_bytes(), type=Script)
    except DAMAGE as error:
        raise damaged(recording.file, error) from None
