"""Recordings of speech that the processor pads or cuts to one length, as Whisper's does."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError, summarise
from exportgate.core.files import refuse_pointer
from exportgate.inputs.folders import AUDIO_SUFFIXES, Annotation
from exportgate.pipelines.items import AudioItem
from exportgate.samples import recordings, texts
from exportgate.tasks.modalities.media import Media, own_file

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, ProcessorMixin

# The rates of Whisper's encoder, from which a miniature's processor is sized.
_POSITIONS_PER_SECOND = 50
_FRAMES_PER_POSITION = 2


class Speech(Media[AudioItem]):
    """Recordings with their transcripts."""

    inputs: tuple[str, ...] = ("input_features",)
    libraries = ("soundfile", "soxr")
    item_type = AudioItem
    suffixes = AUDIO_SUFFIXES
    processor_class = "AutoFeatureExtractor"
    annotation: Annotation = "transcript"
    natural_count = 4

    def builtin(self) -> list[AudioItem]:
        files = sorted(recordings.FOLDER.glob("*.flac"))
        return [
            AudioItem(text, file=file.name, digest=file_digest(file), transcript=text)
            for file, text in zip(files, texts.SPOKEN, strict=True)
        ]

    def process(self, processor: "ProcessorMixin", items: Sequence[AudioItem], own: Path | None) -> Array:
        if not hasattr(processor, "chunk_length"):
            raise GateError(f"{type(processor).__name__} is not supported: only speech models built as Whisper is are.")
        rate = processor.sampling_rate
        sounds = [sound_of(item, own, rate) for item in items]
        features: Array = processor(sounds, sampling_rate=rate, return_tensors="np")[self.inputs[0]]
        return features

    def most_seconds(self, processor: "ProcessorMixin") -> int:
        """Return how much of a recording the model hears."""
        seconds: int = processor.chunk_length
        return seconds

    def notes(self, processor: "ProcessorMixin", items: Sequence[AudioItem], own: Path | None) -> tuple[str, ...]:
        import soundfile

        seconds = self.most_seconds(processor)
        count = sum(soundfile.info(own_file(item, own)).duration > seconds for item in items)
        return (f"{count} of your recordings cut to {seconds} s",) if count else ()

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        import transformers

        positions = config.max_source_positions
        processor = transformers.WhisperFeatureExtractor(chunk_length=positions // _POSITIONS_PER_SECOND)
        return processor, (config.num_mel_bins, _FRAMES_PER_POSITION * positions)


def sound_of(item: AudioItem, own: Path | None, rate: int) -> Array:
    """Return the whole of an item's recording. `own` is the user's `inputs`."""
    sound = read_sound(own_file(item, own if item.own else recordings.FOLDER), rate)
    return sound if item.constant is None else np.full_like(sound, item.constant)


def read_sound(file: Path, rate: int) -> Array:
    """Return the samples of a recording, in one channel and at this sampling rate."""
    import soundfile
    import soxr

    refuse_pointer(file)
    try:
        channels, file_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (RuntimeError, OSError) as error:
        raise GateError(f"Cannot read {file} ({summarise(error, 120)}). Save it again as WAV or FLAC.") from None
    if not len(channels):
        raise GateError(f"{file} holds no sound. Record it again, or remove it.")
    mono = channels.mean(1)
    if file_rate != rate:
        mono = soxr.resample(mono, file_rate, rate)
    return np.asarray(mono)
