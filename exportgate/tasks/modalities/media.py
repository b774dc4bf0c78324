"""What images and sound share: a folder of files with their transcripts, and a processor that makes one array."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.audit.settings.processor import processor_behaviour
from exportgate.core.arrays import Array
from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError
from exportgate.inputs.folders import Says, read_folder
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import MediaItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.timm_checkpoints import is_timms
from exportgate.tasks.base import Behaviour, Modality

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin


class Media(Modality):
    item_type: type[MediaItem]
    suffixes: tuple[str, ...]
    # TrOCR's AutoProcessor is only a tokenizer, so the part is asked for by itself.
    processor_class: str
    # What the user may say of each file where no decoder writes a transcript, and other files that the task reads.
    says: Says = None
    beside: tuple[str, ...] = ()

    @abstractmethod
    def builtin(self) -> list[MediaItem]: ...

    @abstractmethod
    def process(self, processor: "ProcessorMixin", items: Sequence[MediaItem], own: Path | None) -> Array: ...

    def notes(self, processor: "ProcessorMixin", items: Sequence[MediaItem], own: Path | None) -> tuple[str, ...]:
        """What the processor leaves out of the user's files."""
        return ()

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        if (processor := self.processor(checkpoint)) is None:
            raise GateError(
                f"{checkpoint.folder} has no preprocessor_config.json. Save the model's processor there too."
            )
        items = []
        says: Says = "transcript" if pipeline.decoder else self.says
        files, unused = read_folder(own, self.suffixes, says, self.beside) if own else ({}, ())
        for file, transcript in files.items():
            name = file.relative_to(_folder(own)).as_posix()
            items.append(
                self.item_type(name, file=name, digest=file_digest(file), own=True, origin=name, transcript=transcript)
            )
            # A file that cannot be read is reported before anything is exported.
            self.process(processor, items[-1:], own)
        builtin, notes = tuple(self.builtin()), (*unused, *self.notes(processor, items, own))
        # Calibrating on the very inputs that are scored would flatter the result.
        varied = tuple(replace(item, seed=item.seed + 1000) for item in builtin[-4:])
        return Samples(builtin, tuple(items), builtin[: 4 if pipeline.decoder else 16], varied, notes=notes)

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        items = [as_type(item, MediaItem) for item in probe.items]
        return {self.inputs[0]: np.asarray(self.process(self.processor(checkpoint), items, own), np.float32)}

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        processor = self.processor(checkpoint)
        return None if processor is None else processor_behaviour(processor, self.inputs[0])

    def processor(self, checkpoint: Checkpoint) -> "ProcessorMixin | None":
        return _load(self.processor_class, checkpoint.folder, checkpoint.trust_remote_code)


def has_processor(folder: Path) -> bool:
    return any(folder.glob("*processor_config.json")) or is_timms(folder)


def own_file(item: MediaItem, own: Path | None) -> Path:
    return _folder(own) / str(item.file)


def _folder(own: Path | None) -> Path:
    assert own is not None
    return own if own.is_dir() else own.parent


@cache
def _load(name: str, folder: Path, trusted: bool) -> "ProcessorMixin | None":
    import transformers

    return (
        getattr(transformers, name).from_pretrained(folder, trust_remote_code=trusted)
        if has_processor(folder)
        else None
    )
