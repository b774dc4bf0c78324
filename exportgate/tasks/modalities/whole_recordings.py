"""Recordings that go into a model at their own length, as wav2vec 2.0 takes them."""

import json
import string
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.audit.settings.behaviour import NOT_COMPARED
from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.pipelines.facts import BATCH, Samples
from exportgate.pipelines.items import AudioItem, Item
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Behaviour
from exportgate.tasks.modalities.audio import Speech, sound_of
from exportgate.tasks.tokenizing import tokenizer_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

# The shortest recording that is fed, in samples.
_LEAST_SAMPLES = 800
# Probes count their lengths in positions, as for text. Each adds this many samples, which no model's stride divides.
_SAMPLES_STEP = 331
# Attention over a whole recording grows with the square of its length.
_MOST_SECONDS = 30
_MINIATURE_VOCABULARY = ("<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase)


class WholeRecordings(Speech):
    """Recordings whose length is free."""

    miniature_sizes: Mapping[str, object] = {"vocab_size": len(_MINIATURE_VOCABULARY)}

    def __init__(self, main_input: str) -> None:
        """`main_input` is "input_values" for a model that takes the waveform, and "input_features" for its spectrum."""
        self.inputs = (main_input, "attention_mask")
        self._takes_waveform = main_input == "input_values"

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        return {0: BATCH, 1: "num_samples" if self._takes_waveform else "num_frames"}

    def most_seconds(self, processor: "ProcessorMixin") -> int:
        return _MOST_SECONDS

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        if tokenizer_of(checkpoint) is None:
            raise GateError(f"{checkpoint.folder} has no tokenizer. Save the model's tokenizer there too.")
        samples = super().read(checkpoint, model, pipeline, own)
        processor = self.processor(checkpoint)
        assert processor is not None
        rate = processor.sampling_rate

        def with_sizes(items: Sequence[Item]) -> tuple[AudioItem, ...]:
            return tuple(
                replace(item, size=(len(_sound_as_fed(item, own, rate)),), least=_LEAST_SAMPLES)
                for item in self.typed(items)
            )

        builtin = with_sizes(samples.builtin)
        return Samples(
            builtin=builtin,
            own=with_sizes(samples.own),
            gold=samples.gold,
            natural=builtin[: self.natural_count],
            calibration=with_sizes(samples.calibration),
            notes=samples.notes,
            step=_SAMPLES_STEP,
            largest=_MOST_SECONDS * rate,
            unmade=() if processor.return_attention_mask else ("attention_mask",),
        )

    def process(self, processor: "ProcessorMixin", items: Sequence[AudioItem], own: Path | None) -> Array:
        return self._with_mask(processor, items, own)[self.inputs[0]]

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        return self._with_mask(self.processor(checkpoint), self.typed(probe.items), own)

    def _with_mask(self, processor: "ProcessorMixin", items: Sequence[AudioItem], own: Path | None) -> dict[str, Array]:
        """Return the main input and its mask, which is all ones where the processor makes none."""
        rate = processor.sampling_rate
        sounds = [_sound_as_fed(item, own, rate) for item in items]
        processed = processor(sounds, sampling_rate=rate, padding=True, return_tensors="np")
        values = np.asarray(processed[self.inputs[0]], np.float32)
        mask = processed.get("attention_mask", np.ones(values.shape[:2]))
        return {self.inputs[0]: values, "attention_mask": np.asarray(mask, np.int64)}

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        """Return what the processor does, and how the tokenizer turns frames into text."""
        of_features = super().behaviour(checkpoint)
        if of_features is None:
            return None
        processor = self.processor(checkpoint)
        tokenizer = tokenizer_of(checkpoint)
        return {
            **of_features,
            "making an attention_mask": getattr(processor, "return_attention_mask", None),
            "padding_side": getattr(processor, "padding_side", None),
            "the vocabulary": tokenizer.get_vocab() if tokenizer else NOT_COMPARED,
            "the text of every token": _text_of_every_token(tokenizer) if tokenizer else NOT_COMPARED,
        }

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        """Return a processor and the shape of one second of input."""
        import transformers

        if not self._takes_waveform:
            return transformers.SeamlessM4TFeatureExtractor(), (50, config.feature_projection_input_dim)
        # As in released models, a first layer that normalises over time is given no mask.
        takes_mask = getattr(config, "feat_extract_norm", "layer") == "layer"
        return transformers.Wav2Vec2FeatureExtractor(return_attention_mask=takes_mask), (16_000,)

    def miniature_tokenizer(self, shared: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "vocab.json")
            file.write_text(json.dumps({token: id for id, token in enumerate(_MINIATURE_VOCABULARY)}))
            return transformers.Wav2Vec2CTCTokenizer(str(file))


def _text_of_every_token(tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the text of frames in which each token is repeated, and comes again after a blank.

    The lowest id is taken for the blank, as it is in wav2vec 2.0's own vocabulary.
    """
    ids = sorted(tokenizer.get_vocab().values())
    blank = ids[0]
    frames = []
    for id in ids:
        frames += [id, id, blank, id]
    return str(tokenizer.decode(frames))


def _sound_as_fed(item: AudioItem, own: Path | None, rate: int) -> Array:
    """Return a recording at the size that a probe chose, or else within the least and the greatest length."""
    sound = sound_of(item, own, rate)
    if item.resized and item.own and item.size[0] < len(sound):
        # It is cut to fit a graph of one size.
        return sound[: item.size[0]]
    if item.resized:
        # It starts past its opening silence, and repeats as often as it must.
        return np.resize(np.roll(sound, -len(sound) // 3), item.size)
    missing = max(0, _LEAST_SAMPLES - len(sound))
    return np.pad(sound[: _MOST_SECONDS * rate], (0, missing))
