"""Recordings of speech."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError, summarise
from exportgate.core.files import refuse_pointer
from exportgate.inputs.folders import RECORDINGS
from exportgate.pipelines.items import AudioItem, MediaItem
from exportgate.samples import recordings, texts
from exportgate.tasks.modalities.media import Media, own_file

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, ProcessorMixin

# Whisper's encoder has this many positions for each second, and two frames for each position.
_POSITIONS_A_SECOND = 50


class Speech(Media):
    inputs: tuple[str, ...] = ("input_features",)
    libraries = ("soundfile", "soxr")
    item_type = AudioItem
    suffixes = RECORDINGS
    processor_class = "AutoFeatureExtractor"

    def builtin(self) -> list[MediaItem]:
        spoken = zip(sorted(recordings.FOLDER.glob("*.flac")), texts.SPOKEN, strict=True)
        return [AudioItem(text, file=file.name, digest=file_digest(file), transcript=text) for file, text in spoken]

    def process(self, processor: "ProcessorMixin", items: Sequence[MediaItem], own: Path | None) -> Array:
        if not hasattr(processor, "chunk_length"):
            raise GateError(f"{type(processor).__name__} is not supported: only speech models built as Whisper is are.")
        rate = processor.sampling_rate
        sounds = [read_sound(own_file(item, own if item.own else recordings.FOLDER), rate) for item in items]
        features: Array = processor(sounds, sampling_rate=rate, return_tensors="np")[self.inputs[0]]
        return features

    def notes(self, processor: "ProcessorMixin", items: Sequence[MediaItem], own: Path | None) -> tuple[str, ...]:
        import soundfile

        count = sum(soundfile.info(own_file(item, own)).duration > processor.chunk_length for item in items)
        return (f"{count} of your recordings cut to {processor.chunk_length} s",) if count else ()

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        import transformers

        positions = config.max_source_positions
        processor = transformers.WhisperFeatureExtractor(chunk_length=positions // _POSITIONS_A_SECOND)
        return processor, (config.num_mel_bins, 2 * positions)


def read_sound(file: Path, rate: int) -> Array:
    """In one channel, at the model's rate."""
    import soundfile
    import soxr

    refuse_pointer(file)
    try:
        samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (RuntimeError, OSError) as error:
        raise GateError(f"Cannot read {file} ({summarise(error, 120)}). Save it again as WAV or FLAC.") from None
    if not len(samples):
        raise GateError(f"{file} holds no sound. Record it again, or remove it.")
    return np.asarray(samples.mean(1) if own_rate == rate else soxr.resample(samples.mean(1), own_rate, rate))
