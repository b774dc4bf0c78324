"""A task is a modality, which says what goes in, and a head, which says what comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.audit.settings.behaviour import Behaviour as Behaviour
from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, odds_of
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import BATCH, Facts, Samples
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin


Tally = Sequence[tuple[float, float]]


class Modality(ABC):
    """Reads the user's files, has samples of its own, and runs the processor. Its methods run in a worker."""

    # The encoder's inputs, the main one first. Empty where text goes straight to a decoder.
    inputs: tuple[str, ...] = ()
    # What shapes those inputs, beside transformers.
    libraries: tuple[str, ...] = ()
    # What a miniature's config must have for it.
    miniature_sizes: Mapping[str, object] = {}

    @abstractmethod
    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        """The built-in inputs and the user's `own`."""

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        """The encoder's inputs, by the processor in the checkpoint's folder."""
        return {}

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        """The names of those of one of the encoder's inputs."""
        return {0: BATCH}

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        """What the processor in a folder does; None if there is none."""
        return None

    def preview(self, item: Item, own: Path | None) -> str | None:
        """An image of an input for the report, as a data URL."""
        return None

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]] | None":
        """A processor for a miniature's encoder, and the shape of one input that it makes."""
        return None

    def miniature_tokenizer(self, shared: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase | None":
        """What a miniature that does not generate has in place of the tokenizer that miniatures share."""
        return shared if "input_ids" in self.inputs else None


@dataclass(frozen=True)
class Score:
    """A task's own measure of quality, over several answers."""

    values: Mapping[Metric, float] = field(default_factory=dict)
    # The inputs on which the two differ most, with texts for a person to look at.
    examples: Sequence[tuple[Item, Mapping[str, str]]] = ()
    # How many things its shares are of, where those are not positions.
    count: int = 0
    # For an interval: two numbers for each input, such that the value is the sum of the first over that of the second.
    tallies: Mapping[Metric, Tally] = field(default_factory=dict)

    def with_means(self, means: Mapping[Metric, Array | Sequence[Array]]) -> "Score":
        """With more metrics, each the mean of the value, or the values, that every input has."""
        tallies = {k: [(float(np.sum(each)), np.size(each)) for each in inputs] for k, inputs in means.items()}
        values = {k: sum(x for x, _ in tally) / max(1, sum(n for _, n in tally)) for k, tally in tallies.items()}
        return replace(self, values={**self.values, **values}, tallies={**self.tallies, **tallies})


@dataclass(frozen=True)
class Compared:
    """Both sides' answers to some inputs, one by one."""

    facts: Facts
    checkpoint: Checkpoint
    items: Sequence[Item]
    ours: Sequence[Answer]
    theirs: Sequence[Answer]


class Head(ABC):
    """What the outputs mean, how they become the user's answer, and how its quality is scored."""

    metrics: tuple[Metric, ...] = (MEAN_KL, TOP1)
    # How the names of weights begin that it never reads, and that a checkpoint may therefore lack.
    unused_weights: tuple[str, ...] = ()
    # Where the config's id2label names its columns: the labels of a miniature.
    labels: tuple[str, ...] = ()
    # Whether it is scored on the next token of text that is forced on it.
    reads_on = False

    @abstractmethod
    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        """The stages from a modality's inputs to this head's outputs."""

    def completed(self, model: "PreTrainedModel", folder: Path) -> "PreTrainedModel":
        """With the layers that the checkpoint keeps beside transformers' model, and their outputs."""
        return model

    def derived_outputs(self, folder: Path) -> Mapping[str, Callable[[Array, Array], Array]]:
        """Outputs that exports add, each as a function of the main output and the mask. See `EncoderFacts`."""
        return {}

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        """An encoder's answer to one input as the answer's `text`. Only this runs in a worker, and has a tokenizer."""
        return ""

    def says(self, facts: Facts, answer: Answer) -> str:
        """The answer, for people."""
        return answer.text

    def score(self, compared: Compared) -> Score:
        """Beside KL and top-1 agreement, which whatever has logits gets."""
        return Score()

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        """What a baseline keeps of an answer."""
        return OutputFingerprint(label, self.says(facts, answer), odds_of(answer))

    def behaviour(self, folder: Path) -> Behaviour | None:
        """What files in a folder say of how outputs become the answer; None if there are none."""
        return None


@dataclass(frozen=True)
class Task:
    # transformers' name for it.
    name: str
    modality: Modality
    head: Head
    # The first of these that knows a checkpoint's config loads it.
    auto_classes: tuple[str, ...]
    # How the names of its models' classes end, by which it is inferred.
    class_endings: tuple[str, ...] = ()
    # Model types whose miniature is for this task, unless `task` says otherwise.
    miniatures: tuple[str, ...] = ()
    # Tasks of the same name for other kinds of model. A checkpoint gets the first whose `class_endings` it has.
    variants: tuple["Task", ...] = ()

    def suiting(self, checkpoint: Checkpoint) -> "Task":
        config = (read_json(checkpoint.folder / "config.json") if self.variants else None) or {}
        name = str((config.get("architectures") or [""])[0])
        return next((task for task in self.variants if name.endswith(task.class_endings)), self)

    @cached_property
    def pipeline(self) -> Pipeline:
        return self.head.pipeline(self.modality.inputs)
