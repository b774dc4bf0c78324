"""A checkpoint's tokenizer as the two graphs that OpenVINO GenAI needs, converted in that client's interpreter."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path

from exportgate.core.digests import code_digest, file_digest
from exportgate.core.errors import GateError, WorkerLost
from exportgate.make.target import Target
from exportgate.models.clients.interpreters import interpreter, releases
from exportgate.models.clients.openvino_genai import CLIENT, convert_tokenizer
from exportgate.models.source import SourceModel
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import read_json
from exportgate.store.objects import Store
from exportgate.workers.worker import WorkerLauncher

# The model types whose graphs, as we cut them, are those that its pipelines for sound and for images drive.
_OTHER_TYPES = ("whisper", "llava", "gemma3")
_MISSING = "The converter was not installed. Run `exportgate setup openvino-genai`, and export again."


@dataclass(frozen=True)
class Converted:
    folder: Path | None = None
    # Why there is none, where one was wanted.
    lack: str = ""

    @property
    def needs(self) -> list[str]:
        return [f"objects/{self.folder.name}"] if self.folder else []


def converter(target: Target, source: SourceModel) -> dict[str, str] | None:
    """Its releases, which are empty if it is missing. None for an export that needs none."""
    task, kind = source.task.name, (read_json(source.checkpoint.folder / "config.json") or {}).get("model_type")
    wanted = task == "text-generation" or (task in CLIENT.tasks and kind in _OTHER_TYPES)
    if target.runtime.suffix != ".xml" or not wanted:
        return None
    try:
        return releases(CLIENT)
    except GateError:
        return {}


def converted(target: Target, source: SourceModel, store: Store, launcher: WorkerLauncher) -> Converted:
    """An export is of use without them, so what keeps them from being made is only noted."""
    checkpoint = source.checkpoint
    if not (versions := converter(target, source)):
        return Converted(lack="" if versions is None else _MISSING)
    if not (identity := launcher.run("reading the tokenizer", _identity, checkpoint)):
        return Converted(lack="The checkpoint has no tokenizer.")
    theirs = replace(launcher, fresh=True, python=interpreter(CLIENT))

    def build(folder: Path) -> None:
        arguments = checkpoint.folder, folder, checkpoint.trust_remote_code
        theirs.run("converting the tokenizer", convert_tokenizer, *arguments)

    code = code_digest(Path(inspect.getfile(convert_tokenizer)))
    recipe = {"tokenizer": identity, "converter": versions, "code": code}
    try:
        return Converted(store.obtain(recipe, build, launcher.tell).path)
    except WorkerLost:
        raise
    except GateError as error:
        return Converted(lack=f"openvino-tokenizers cannot convert its tokenizer: {error}")


def _identity(checkpoint: Checkpoint) -> list[object] | None:
    from exportgate.sources.pretrained import companion_files, load_tokenizer

    if (tokenizer := load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)) is None:
        return None
    names = sorted({*companion_files(checkpoint)} - {"config.json", "generation_config.json"})
    return [type(tokenizer).__name__, {name: file_digest(checkpoint.folder / name) for name in names}]
