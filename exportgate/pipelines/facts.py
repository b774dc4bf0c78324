"""What a checkpoint shows of itself when it is loaded once. Probes are made from it, and signatures judged by it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.limits import Limits
from exportgate.pipelines.gold import Gold
from exportgate.pipelines.items import ImageItem, Item
from exportgate.pipelines.module_facts import BATCH as BATCH
from exportgate.pipelines.module_facts import ModuleFacts

# Token ids. The facts also use it for other rows of integers, such as shapes and counts.
Tokens = tuple[int, ...]
# A port's shape. A free axis has its name, and any other its size.
Axes = tuple[int | str, ...]
# The names of the free axes beside BATCH: tokens, and the texts that an image is matched against.
LENGTH = "sequence_length"
TEXTS = "text_batch_size"


@dataclass(frozen=True)
class PromptImage:
    """An image in a vision-language model's prompt."""

    token: int
    item: ImageItem
    # How many places it takes in a prompt, and in how many rows and columns those lie.
    count: int
    grid: tuple[int, int]


@dataclass(frozen=True)
class Samples:
    """A modality's inputs, ready for one checkpoint."""

    # The built-in inputs, and the user's.
    builtin: tuple[Item, ...]
    own: tuple[Item, ...]
    # Enough natural input for a steady mean, and other input for exporters that set their ranges from some.
    natural: tuple[Item, ...]
    calibration: tuple[Item, ...]
    multilingual: tuple[Item, ...] = ()
    pairs: tuple[Item, ...] = ()
    # For a model that takes pairs: queries, each with several passages.
    ranked: tuple[Item, ...] = ()
    # For a vision-language model: every image that is in some prompt.
    images: tuple[PromptImage, ...] = ()
    # For a vision-language model: prompts of one built-in image each, in different sizes.
    alone: tuple[Item, ...] = ()
    # For a vision-language model: a prompt with an image of one colour.
    blank: tuple[Item, ...] = ()
    # For text: tokens to make other texts of, and how many ids there are.
    passage: Tokens = ()
    vocabulary: int = 0
    notes: tuple[str, ...] = ()
    # For images or recordings of any size, in pixels or samples: how much a side grows for each unit of a probe's
    # length, and the longest side that a probe gets.
    step: int = 0
    largest: int = 0
    # Inputs that the model takes and its processor does not make.
    unmade: tuple[str, ...] = ()
    # The token that a masked language model fills in.
    mask_id: int | None = None
    # For each of `own`: its right answer, or None. It is empty if the task reads none.
    gold: tuple[Gold | None, ...] = ()


@dataclass(frozen=True)
class EncoderFacts:
    """What a model's encoder takes and gives."""

    # The sizes of each input, and of the output, after the batch axis. Those of text inputs are free, and empty here.
    shapes: dict[str, Tokens]
    output_shape: Tokens
    # The output's usual root mean square.
    scale: float
    # The mean and spread of each of its channels, from which synthetic states are drawn for a decoder alone.
    channels: tuple[tuple[float, ...], ...] = ()
    # Further outputs that the reference can give, with one vector for a row. A name such as "sentence_embedding: ..."
    # is a deliberately wrong variant of that output, which is described after the colon. It serves to name a mistake.
    other_outputs: tuple[str, ...] = ()
    # The whole shape of each input and output, and the outputs beside the main one that the model has.
    axes: dict[str, Axes] = field(default_factory=dict)
    beside: tuple[str, ...] = ()
    # For a recording under a mask: how many samples make its first frame, and how many each later frame adds.
    frames: Tokens = ()
    # Whether padding changes the original's answer for a row, mask or no mask.
    padding_leaks: bool = False

    @property
    def reads_tokens(self) -> bool:
        """Whether text is its main input."""
        return next(iter(self.shapes)) == "input_ids"

    @property
    def free_axes(self) -> list[str]:
        """The names of its inputs' free axes, starting with the batch."""
        labels = [label for name in self.shapes for label in self.free(name).values()]
        return list(dict.fromkeys([BATCH, *labels]))

    def free(self, name: str) -> dict[int, str]:
        """Return the name of each free axis of an input or output, by the axis's index."""
        return {axis: size for axis, size in enumerate(self.axes.get(name, ())) if isinstance(size, str)}


@dataclass(frozen=True)
class DecoderFacts:
    """What a model's decoder takes, gives and carries from step to step."""

    # The width of its logits.
    vocabulary: int
    # Natural text, from which rows of any length are cut.
    passage: Tokens
    # The tokens that end a reply.
    stop_ids: Tokens = ()
    layers: int = 0
    # Each cached tensor's sizes after the batch, before any token, by names such as "0.key" and "1.conv_state".
    cache: dict[str, Tokens] = field(default_factory=dict)
    # Whether it carries anything from step to step, and whether some of that is convolution or recurrent state.
    incremental: bool = True
    replaces_state: bool = False
    # Where the config changes behaviour: the length, and "window", "RoPE switch" or "dynamic RoPE switch".
    # A RoPE switch is the length past which the model scales its rotary frequencies differently.
    boundaries: tuple[tuple[int, str], ...] = ()
    # Those of attention_mask and position_ids that its `forward` does not take.
    ignored: tuple[str, ...] = ()
    # Whether gaps in position_ids change its answers.
    takes_gaps: bool = False
    # The RoPE switch at which `generate()` drops its cache and feeds the whole sequence again, as Phi-3's does.
    recomputes_past: int | None = None
    # Whether its logits at a position are the same whatever padding, batch mates and later tokens there are.
    depends_only_on_prefix: bool = False


@dataclass(frozen=True)
class TowerInput:
    """One of a vision tower's inputs, as it is for the first image."""

    shape: Tokens
    # The indices of the axes whose sizes differ between images.
    free: Tokens
    dtype: str
    # All its values, or one that can stand for all.
    values: tuple[float, ...]

    def example(self) -> Array:
        """Return an array of this shape and type."""
        return np.resize(np.array(self.values, self.dtype), self.shape)


@dataclass(frozen=True)
class VisionFacts:
    """How a vision-language model takes images."""

    images: tuple[PromptImage, ...]
    inputs: dict[str, TowerInput]
    # The model's own id for an image's places.
    placeholder: int
    # The id of some plain text, which takes the places of an image that a probe has cut.
    filler: int
    # The width of the decoder's embeddings.
    width: int
    # Whether it has multimodal RoPE, whose positions have three axes.
    on_grid: bool
    # Whether its decoder needs token_type_ids, which say which tokens are an image's.
    typed: bool = False
    # To how many of its first layers further features are added.
    deepstack: int = 0

    def image(self, token: int) -> PromptImage:
        """Return the image that has this token."""
        return self._by_token[token]

    @cached_property
    def _by_token(self) -> dict[int, PromptImage]:
        return {image.token: image for image in self.images}


@dataclass(frozen=True)
class Parameters:
    """How many parameters a model has."""

    # How many an export needs. Tied ones count once in each graph.
    needed: int
    # How many more it would hold if no weights were tied.
    tied: int
    # How many the model has, with the parts that are never run.
    total: int
    # How many values each distinct matrix has.
    matrices: Tokens


@dataclass(frozen=True)
class Facts:
    """All that is known of one checkpoint. It has the facts of each stage that its pipeline has."""

    samples: Samples
    parameters: Parameters
    encoder: EncoderFacts | None = None
    decoder: DecoderFacts | None = None
    # The most tokens that it has positions for.
    max_length: int | None = None
    pad_id: int = 0
    special_ids: Tokens = ()
    # What a classifier's columns mean.
    labels: tuple[str, ...] = ()
    # The transform that makes probabilities of its logits: "softmax" or "sigmoid".
    probabilities: str = "softmax"
    # Whether a classifier's outputs are amounts, and not the logits of classes.
    is_regression: bool = False
    # A digest of what its tokenizer and processor do, which saving them again does not change.
    preprocessing: str = ""
    notes: tuple[str, ...] = ()
    # The name of the list that holds its layers, such as "model.layers".
    layer_stack: str = ""
    has_gelu: bool = False
    vision: VisionFacts | None = None
    # For a module of the user's own, which has none of the stages above.
    module: ModuleFacts | None = None

    @property
    def limits(self) -> Limits:
        """What the source itself cannot be asked to do."""
        has_cache = self.decoder is None or self.decoder.incremental
        return Limits(max_length=self.max_length, cache=has_cache)
