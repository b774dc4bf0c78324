"""What a checkpoint shows of itself when it is loaded once. Probes are made from it, and signatures judged by it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.limits import Limits
from exportgate.pipelines.items import ImageItem, Item

Tokens = tuple[int, ...]
# A port's shape. A free axis has its name, and any other its size.
Axes = tuple[int | str, ...]
# The names of the free axes: rows, tokens, and the texts that an image is matched against.
BATCH = "batch_size"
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
    # For a vision-language model: every image in a prompt, and a prompt for each size of the built-in ones.
    images: tuple[PromptImage, ...] = ()
    alone: tuple[Item, ...] = ()
    # For text: tokens to make other texts of, and how many ids there are.
    passage: Tokens = ()
    vocabulary: int = 0
    notes: tuple[str, ...] = ()
    # Where items differ in size: what one more position of a probe adds to it, and the largest that a probe gets.
    step: int = 0
    largest: int = 0
    # Inputs that the model takes and its processor does not make.
    unmade: tuple[str, ...] = ()
    # The token that a masked language model fills in.
    mask_id: int | None = None


@dataclass(frozen=True)
class EncoderFacts:
    """What a model's encoder takes and gives."""

    # The sizes of each input, and of the output, after the batch axis. Those of text inputs are free, and empty here.
    shapes: dict[str, Tokens]
    output_shape: Tokens
    # The output's usual root mean square.
    scale: float
    # The mean and spread of each of its channels, from which states are made up for a decoder alone.
    channels: tuple[tuple[float, ...], ...] = ()
    # Further outputs that the reference can give, one vector for a row. After a colon comes a way to get one wrong.
    other_outputs: tuple[str, ...] = ()
    # The whole shape of each input and output, and the outputs beside the main one that the model has.
    axes: dict[str, Axes] = field(default_factory=dict)
    beside: tuple[str, ...] = ()
    # For a recording under a mask: the samples that make its first frame, and those that each later frame adds.
    frames: Tokens = ()
    # Whether padding changes the original's answer for a row, mask or no mask.
    padding_leaks: bool = False

    @property
    def reads_tokens(self) -> bool:
        """Whether text is its main input."""
        return next(iter(self.shapes)) == "input_ids"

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
    # Where the config changes behaviour: the length, and "window" or "RoPE switch".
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
    # The model's own id for an image's places, and that of some plain text.
    placeholder: int
    filler: int
    # The width of the decoder's embeddings.
    width: int
    # Whether its positions have three axes, and whether its decoder has to be told which tokens are an image's.
    on_grid: bool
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

    # How many an export needs, counting tied ones once; how many of those it uses twice; and with the unused parts.
    needed: int
    tied: int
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
    # What makes probabilities of its logits.
    probabilities: str = "softmax"
    notes: tuple[str, ...] = ()
    vision: VisionFacts | None = None

    @property
    def limits(self) -> Limits:
        """What the source itself cannot be asked to do."""
        has_cache = self.decoder is None or self.decoder.incremental
        return Limits(max_length=self.max_length, cache=has_cache)
