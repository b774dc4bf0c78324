"""What images and recordings share: a folder of files with their annotations, and a processor that makes arrays."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from exportgate.audit.settings.processor import processor_behaviour
from exportgate.core.arrays import Array
from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError
from exportgate.inputs.folders import Annotation, Folder, read_folder
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.gold import Gold, RightTexts
from exportgate.pipelines.items import Item, MediaItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.timm_checkpoints import is_timms
from exportgate.tasks.base import Behaviour, Modality

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

MediaT = TypeVar("MediaT", bound=MediaItem)
# Calibrating on the very images that are scored would flatter the result, so those that calibrate have other seeds.
CALIBRATION_SEED_OFFSET = 1000
CALIBRATION_COUNT = 4


class Media(Modality, Generic[MediaT]):
    """Images or recordings, as items of one type."""

    item_type: type[MediaT]
    # The suffixes of the files in the user's folder that are inputs.
    suffixes: tuple[str, ...]
    # The class that loads the processor. TrOCR's AutoProcessor is only a tokenizer, so the part is asked for by itself.
    processor_class: str
    # How many of the built-in inputs give a steady mean. Fewer do where each has many positions.
    natural_count: int
    # Whether each of the user's files may come with a transcript, or with a label.
    annotation: Annotation = None
    # The names of other files in the user's folder that the task reads, such as labels.txt.
    also_read: tuple[str, ...] = ()

    @abstractmethod
    def builtin(self) -> list[MediaT]:
        """Return the built-in inputs."""

    @abstractmethod
    def process(self, processor: "ProcessorMixin", items: Sequence[MediaT], own: Path | None) -> Array:
        """Return the model's main input for a batch of items."""

    def notes(self, processor: "ProcessorMixin", items: Sequence[MediaT], own: Path | None) -> tuple[str, ...]:
        """Return notes of what the processor leaves out of the user's files."""
        return ()

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        processor = self.processor(checkpoint)
        if processor is None:
            raise GateError(
                f"{checkpoint.folder} has no preprocessor_config.json. Save the model's processor there too."
            )
        folder = read_folder(own, self.suffixes, self.annotation, self.also_read) if own else Folder([], {}, {}, ())
        own_items = self._own_items(processor, folder, own) if own else ()
        builtin = tuple(self.builtin())
        calibration = [replace(item, seed=item.seed + CALIBRATION_SEED_OFFSET) for item in builtin[-CALIBRATION_COUNT:]]
        return Samples(
            builtin=builtin,
            own=own_items,
            gold=self.gold(folder, model),
            natural=builtin[: self.natural_count],
            calibration=tuple(calibration),
            notes=(*folder.notes, *self.notes(processor, own_items, own)),
        )

    def gold(self, folder: Folder, model: "PreTrainedModel") -> tuple[Gold | None, ...]:
        """Return the right answer to each of the user's files: its transcript, if it has one."""
        transcripts = [folder.transcripts.get(file) for file in folder.files]
        return tuple(None if text is None else RightTexts((text,)) for text in transcripts)

    def _own_items(self, processor: "ProcessorMixin", folder: Folder, own: Path) -> tuple[MediaT, ...]:
        items = []
        for file in folder.files:
            name = file.relative_to(_folder_of(own)).as_posix()
            transcript = folder.transcripts.get(file)
            item = self.item_type(
                name, file=name, digest=file_digest(file), transcript=transcript, own=True, origin=name
            )
            # A file that cannot be read is reported before anything is exported.
            self.process(processor, [item], own)
            items.append(item)
        return tuple(items)

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        values = self.process(self.processor(checkpoint), self.typed(probe.items), own)
        return {self.inputs[0]: np.asarray(values, np.float32)}

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        processor = self.processor(checkpoint)
        return None if processor is None else processor_behaviour(processor, self.inputs[0])

    def processor(self, checkpoint: Checkpoint) -> "ProcessorMixin | None":
        """Return the processor in a checkpoint's folder, if it has one."""
        return _load_processor(self.processor_class, checkpoint.folder, checkpoint.trust_remote_code)

    def typed(self, items: Sequence[Item]) -> list[MediaT]:
        """Return items that this modality has made, as its own type."""
        return [as_type(item, self.item_type) for item in items]


def has_processor(folder: Path) -> bool:
    """Return whether a folder has the settings of a processor. timm keeps those in config.json."""
    return any(folder.glob("*processor_config.json")) or is_timms(folder)


def own_file(item: MediaItem, own: Path | None) -> Path:
    """Return the path of an item's file, given the folder or the file that the item was read from."""
    assert own is not None
    return _folder_of(own) / str(item.file)


def _folder_of(own: Path) -> Path:
    return own if own.is_dir() else own.parent


@cache
def _load_processor(class_name: str, folder: Path, trust_remote_code: bool) -> "ProcessorMixin | None":
    import transformers

    if not has_processor(folder):
        return None
    return getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=trust_remote_code)
