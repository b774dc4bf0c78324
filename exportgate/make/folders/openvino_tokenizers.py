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
from exportgate.tasks import TEXT_GENERATION
from exportgate.workers.worker import WorkerLauncher

# The model types whose graphs, as we cut them, are those that the engine's pipelines for speech and for images drive.
_SPEECH_AND_IMAGE_TYPES = ("whisper", "llava", "gemma3")
_NOT_INSTALLED = "The converter was not installed. Run `exportgate setup openvino-genai`, and export again."
# These lie beside a tokenizer's files, and have no bearing on it.
_MODEL_SETTINGS = {"config.json", "generation_config.json"}


@dataclass(frozen=True)
class Converted:
    """The folder in the store that holds a converted tokenizer, if there is one."""

    folder: Path | None = None
    # Where one was wanted and there is none, the sentence that tells the user why.
    why_missing: str = ""

    @property
    def needs(self) -> list[str]:
        """The objects in the store that an artifact with this tokenizer depends on."""
        return [f"objects/{self.folder.name}"] if self.folder else []


def converter(target: Target, source: SourceModel) -> dict[str, str] | None:
    """Return the converter's releases, for an artifact's key.

    They are empty if it is not installed, and None for an export that needs no converted tokenizer.
    """
    if not _needs_converted_tokenizer(target, source):
        return None
    try:
        return releases(CLIENT)
    except GateError:
        return {}


def converted(target: Target, source: SourceModel, store: Store, launcher: WorkerLauncher) -> Converted:
    """Return the converted tokenizer, converting it unless the store has it.

    An export is of use without one, so whatever keeps it from being made is only noted.
    """
    checkpoint = source.checkpoint
    versions = converter(target, source)
    if versions is None:
        return Converted()
    if not versions:
        return Converted(why_missing=_NOT_INSTALLED)
    identity = launcher.run("reading the tokenizer", _tokenizer_identity, checkpoint)
    if not identity:
        return Converted(why_missing="The checkpoint has no tokenizer.")
    client_launcher = replace(launcher, fresh=True, python=interpreter(CLIENT))

    def build(folder: Path) -> None:
        client_launcher.run(
            "converting the tokenizer", convert_tokenizer, checkpoint.folder, folder, checkpoint.trust_remote_code
        )

    code = code_digest(Path(inspect.getfile(convert_tokenizer)))
    recipe = {"tokenizer": identity, "converter": versions, "code": code}
    try:
        return Converted(store.obtain(recipe, build, launcher.tell).path)
    except WorkerLost:
        raise
    except GateError as error:
        return Converted(why_missing=f"openvino-tokenizers cannot convert its tokenizer: {error}")


def _needs_converted_tokenizer(target: Target, source: SourceModel) -> bool:
    if target.runtime.suffix != ".xml" or not target.suits_clients:
        return False
    if source.task.name == TEXT_GENERATION:
        return True
    config = read_json(source.checkpoint.folder / "config.json") or {}
    return source.task.name in CLIENT.tasks and config.get("model_type") in _SPEECH_AND_IMAGE_TYPES


def _tokenizer_identity(checkpoint: Checkpoint) -> list[object] | None:
    """Return the tokenizer's class and its files' digests, or None if the checkpoint has no tokenizer."""
    from exportgate.sources.pretrained import companion_files, load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    if tokenizer is None:
        return None
    names = sorted(set(companion_files(checkpoint)) - _MODEL_SETTINGS)
    digests = {name: file_digest(checkpoint.folder / name) for name in names}
    return [type(tokenizer).__name__, digests]
