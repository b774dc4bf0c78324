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
from exportgate.tasks.graders.base import Grader

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

# A numerator and a denominator for each input. A metric is the ratio of their sums, and resampling gives its interval.
Tally = Sequence[tuple[float, float]]
# An input, with texts for a person to look at, under headings such as "artifact" and "reference".
Example = tuple[Item, Mapping[str, str]]
MOST_EXAMPLES = 5


class Modality(ABC):
    """Reads the user's files, has samples of its own, and runs the processor. Its methods run in a worker.

    In each method, `own` is the path of the user's `inputs`, if there are any.
    """

    # The encoder's inputs, the main one first. Empty where text goes straight to a decoder.
    inputs: tuple[str, ...] = ()
    # The libraries beside transformers whose versions can change those inputs.
    libraries: tuple[str, ...] = ()
    # The values, by key, that a miniature's config must have to suit the modality.
    miniature_sizes: Mapping[str, object] = {}

    @abstractmethod
    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        """Return the built-in inputs and the user's, ready for this checkpoint."""

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        """Return the encoder's inputs for a probe, as the processor in the checkpoint's folder makes them."""
        return {}

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        """Return the names of the axes whose size is free in one of the encoder's inputs, by their indices."""
        return {0: BATCH}

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        """Return what the processor in the checkpoint's folder does to fixed inputs, or None if there is none.

        The settings check calls this for the source's folder and for the artifact's, and compares the two.
        """
        return None

    def preview(self, item: Item, own: Path | None) -> str | None:
        """Return an image of an input for the report, as a data URL, if it has one."""
        return None

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]] | None":
        """Return a processor for a miniature's encoder and the shape of one input that it makes, if it needs one."""
        return None

    def miniature_tokenizer(self, shared: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase | None":
        """Return the tokenizer for a miniature that does not generate, given the one that miniatures share."""
        return shared if "input_ids" in self.inputs else None


def tally_ratio(tally: Tally) -> float:
    """Return the sum of a tally's numerators over that of its denominators, which counts as at least 1."""
    numerator = sum(part for part, _ in tally)
    denominator = sum(whole for _, whole in tally)
    return numerator / max(1, denominator)


@dataclass(frozen=True)
class Score:
    """A task's own measure of quality, over several answers."""

    values: Mapping[Metric, float] = field(default_factory=dict)
    # The inputs on which the artifact and the reference differ most.
    examples: Sequence[Example] = ()
    # The sample size behind its values, where that is a number of entities or boxes. With 0, positions are counted.
    count: int = 0
    # The tally behind each value that is to get a confidence interval.
    tallies: Mapping[Metric, Tally] = field(default_factory=dict)

    def with_means(self, per_input: Mapping[Metric, Array | Sequence[Array]]) -> "Score":
        """Return the score with a mean and a tally added for each metric, given one value or an array per input."""
        values = dict(self.values)
        tallies = dict(self.tallies)
        for metric, of_inputs in per_input.items():
            tallies[metric] = [(float(np.sum(of_input)), np.size(of_input)) for of_input in of_inputs]
            values[metric] = tally_ratio(tallies[metric])
        return replace(self, values=values, tallies=tallies)


@dataclass(frozen=True)
class Compared:
    """The artifact's and the reference's answers to some inputs, with one answer of each for each item."""

    facts: Facts
    checkpoint: Checkpoint
    items: Sequence[Item]
    artifact: Sequence[Answer]
    reference: Sequence[Answer]


class Head(ABC):
    """What a model's outputs mean, how they become the user's answer, and how its quality is scored."""

    # The metrics that can have a budget in models.toml.
    metrics: tuple[Metric, ...] = (MEAN_KL, TOP1)
    # The keys in models.toml that limit its score against the user's labels, and how many of its answers may change.
    label_budgets: tuple[str, ...] = ()
    # The prefixes of the weights that it never reads, and that a checkpoint may therefore lack.
    unused_weights: tuple[str, ...] = ()
    # The labels that a miniature gets. Empty unless the config's id2label names the columns of the head's logits.
    labels: tuple[str, ...] = ()
    # Whether it is scored by teacher forcing, on the next token at each position of a text. If so, `score` is not used.
    reads_on = False
    # Whether its answers are spans of the text, which a server finds by the tokenizer's character offsets.
    reads_offsets = False

    @abstractmethod
    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        """Return the stages from a modality's inputs to this head's outputs."""

    def completed(self, model: "PreTrainedModel", folder: Path) -> "PreTrainedModel":
        """Return the model with the layers added that transformers does not load, such as a sentence's pooling."""
        return model

    def derived_outputs(self, folder: Path) -> Mapping[str, Callable[[Array, Array], Array]]:
        """Return the outputs that exports add, each as a function of the main output and the attention mask.

        They are named as in `EncoderFacts.other_outputs`.
        """
        return {}

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        """Decode the outputs for one input into what is stored as `answer.text`, for a model with no decoder.

        This runs in a worker, so it may use the tokenizer. `in_words` and `score` then read the stored text.
        """
        return ""

    def in_words(self, facts: Facts, answer: Answer) -> str:
        """Return the answer as a person would read it."""
        return answer.text

    def both_in_words(self, compared: Compared) -> tuple[list[str], list[str]]:
        """Return the artifact's answers in words, and then the reference's."""
        of_artifact = [self.in_words(compared.facts, answer) for answer in compared.artifact]
        of_reference = [self.in_words(compared.facts, answer) for answer in compared.reference]
        return of_artifact, of_reference

    def score(self, compared: Compared) -> Score:
        """Return the head's own metrics. Any model with logits also gets KL and top-1 agreement from the caller."""
        return Score()

    def grader(self, facts: Facts, checkpoint: Checkpoint) -> Grader | None:
        """Return what scores its answers to the user's inputs against their labels, if anything can."""
        return None

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        """Return what a baseline keeps of an answer."""
        return OutputFingerprint(label, self.in_words(facts, answer), odds_of(answer))

    def behaviour(self, folder: Path) -> Behaviour | None:
        """Return a folder's settings for turning outputs into the answer, such as its pooling, or None if it has none.

        The settings check calls this for the source's folder and for the artifact's, and compares the two.
        """
        return None


@dataclass(frozen=True)
class Task:
    """A kind of model: what goes in, what comes out, and how transformers loads it."""

    # transformers' name for it.
    name: str
    modality: Modality
    head: Head
    # The first of these that knows a checkpoint's config loads it.
    auto_classes: tuple[str, ...]
    # How the names of its models' classes end, by which it is inferred.
    class_endings: tuple[str, ...] = ()
    # Model types whose miniature is for this task, unless models.toml sets another `task`.
    miniatures: tuple[str, ...] = ()
    # Tasks of the same name for other kinds of model, such as CTC beside Whisper. `suiting` chooses among them.
    variants: tuple["Task", ...] = ()

    def suiting(self, checkpoint: Checkpoint) -> "Task":
        """Return the first variant whose `class_endings` the checkpoint's class has, or else the task itself."""
        if not self.variants:
            return self
        config = read_json(checkpoint.folder / "config.json") or {}
        architectures = config.get("architectures") or [""]
        for variant in self.variants:
            if str(architectures[0]).endswith(variant.class_endings):
                return variant
        return self

    @cached_property
    def pipeline(self) -> Pipeline:
        """The stages from the modality's inputs to the head's outputs."""
        return self.head.pipeline(self.modality.inputs)
