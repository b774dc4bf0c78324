"""Recordings that go into a model at their own length."""

import json
import string
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.inputs.folders import Says
from exportgate.pipelines.facts import BATCH, Samples
from exportgate.pipelines.items import AudioItem, Item, MediaItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.samples import recordings
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Behaviour
from exportgate.tasks.heads.finder import tokenizer_of
from exportgate.tasks.modalities.audio import Speech, read_sound
from exportgate.tasks.modalities.media import own_file

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

# In samples. A step is no multiple of any model's stride.
_LEAST, _STEP = 800, 331
# Attention over a whole recording grows with the square of its length.
_MOST_SECONDS = 30
_LETTERS = ("<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase)


class Recordings(Speech):
    says: Says = "transcript"
    miniature_sizes: Mapping[str, object] = {"vocab_size": len(_LETTERS)}

    def __init__(self, main: str) -> None:
        """`main` is the name of the model's input: the sound itself, or its spectrum."""
        self.inputs = (main, "attention_mask")

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        return {0: BATCH, 1: "num_samples" if self.inputs[0] == "input_values" else "num_frames"}

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        if tokenizer_of(checkpoint) is None:
            raise GateError(f"{checkpoint.folder} has no tokenizer. Save the model's tokenizer there too.")
        samples, processor = super().read(checkpoint, model, pipeline, own), self.processor(checkpoint)
        assert processor is not None

        def measured(item: Item) -> Item:
            return replace(as_type(item, AudioItem), size=(len(_sound(processor, item, own)),), least=_LEAST)

        builtin, longest = tuple(map(measured, samples.builtin)), _MOST_SECONDS * processor.sampling_rate
        groups = Samples(builtin, tuple(map(measured, samples.own)), builtin[:4], builtin[-4:], notes=samples.notes)
        unmade = () if processor.return_attention_mask else ("attention_mask",)
        return replace(groups, step=_STEP, largest=longest, unmade=unmade)

    def process(self, processor: "ProcessorMixin", items: Sequence[Item], own: Path | None) -> Array:
        return self._processed(processor, items, own)[self.inputs[0]]

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        return self._processed(self.processor(checkpoint), probe.items, own)

    def _processed(self, processor: "ProcessorMixin", items: Sequence[Item], own: Path | None) -> dict[str, Array]:
        sounds, options = [_sound(processor, item, own) for item in items], {"padding": True, "return_tensors": "np"}
        made = processor(sounds, sampling_rate=processor.sampling_rate, **options)
        values = np.asarray(made[self.inputs[0]], np.float32)
        mask = np.asarray(made.get("attention_mask", np.ones(values.shape[:2])), np.int64)
        return {self.inputs[0]: values, "attention_mask": mask}

    def notes(self, processor: "ProcessorMixin", items: Sequence[MediaItem], own: Path | None) -> tuple[str, ...]:
        import soundfile

        count = sum(soundfile.info(own_file(item, own)).duration > _MOST_SECONDS for item in items)
        return (f"{count} of your recordings cut to {_MOST_SECONDS} s",) if count else ()

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        """With how its tokenizer turns frames into text."""
        if (found := super().behaviour(checkpoint)) is None:
            return None
        processor, tokenizer = self.processor(checkpoint), tokenizer_of(checkpoint)
        ids = sorted(tokenizer.get_vocab().values()) if tokenizer else []
        frames = [each for id in ids for each in (id, id, ids[0], id)]
        return {
            **found,
            "making an attention_mask": getattr(processor, "return_attention_mask", None),
            "padding_side": getattr(processor, "padding_side", None),
            "the vocabulary": tokenizer.get_vocab() if tokenizer else ...,
            "the text of every token": tokenizer.decode(frames) if tokenizer else ...,
        }

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        """As in released models, a first layer that normalises over time is given no mask."""
        import transformers

        if self.inputs[0] == "input_features":
            return transformers.SeamlessM4TFeatureExtractor(), (50, config.feature_projection_input_dim)
        masked = getattr(config, "feat_extract_norm", "layer") == "layer"
        return transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked), (16_000,)

    def miniature_tokenizer(self, shared: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "vocab.json").write_text(json.dumps({letter: id for id, letter in enumerate(_LETTERS)}))
            return transformers.Wav2Vec2CTCTokenizer(str(Path(folder, "vocab.json")))


def _sound(processor: "ProcessorMixin", given: Item, own: Path | None) -> Array:
    """One that is resized starts past its opening silence, and repeats as often as it must."""
    item = as_type(given, AudioItem)
    sound = read_sound(own_file(item, own if item.own else recordings.FOLDER), processor.sampling_rate)
    if item.resized:
        return np.resize(np.roll(sound, -len(sound) // 3), item.size)
    return np.pad(sound[: _MOST_SECONDS * processor.sampling_rate], (0, max(0, _LEAST - len(sound))))
