"""The interface of a probe maker, and the groups of probes that every kind of pipeline makes in the same way."""

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from exportgate.core.errors import NotApplicable
from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Facts, Tokens
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.pipelines.probe import Probe

# The left and the right padding of each row.
Padding = Sequence[tuple[int, int]]
ONE_ROW: Padding = ((0, 0),)
# From the size of a vocabulary to the ids that a probe should feed.
ChooseIds = Callable[[int], Tokens]

# How far a probe goes past a window, a switch, and the stated length, where a baked-in table is likely to end.
BEYOND = 16
# The most logits that one probe's answer keeps whole.
MOST_KEPT_VALUES = 40_000_000
# The most tokens that are generated for an input that is scored.
LONGEST_REPLY = 128
# A vocabulary up to this size is fed whole.
_WHOLE_VOCABULARY = 1024
# Of a larger one, only a sample and both ends are fed. The other rows are left to the checks that read the weights.
_SAMPLED_IDS = 480
_IDS_AT_EACH_END = 8
_LONGEST_ROW_OF_IDS = 256
# A real input of a model's whole length is fed only up to this many tokens, and this many tokens times parameters.
_LONGEST_INPUT = 8200
_MOST_WORK = 4e11
# The most real tokens in a row whose padding goes past a threshold.
_SHORT_ROW = 8
# How often a degenerate text repeats its one token.
REPEATS = 48
# A model with no passage of text draws its offsets from this range.
_OFFSETS_WITHOUT_TEXT = 99


def is_affordable(facts: Facts, length: int) -> bool:
    """Return whether a real input of `length` tokens is cheap enough to feed without being asked to."""
    return length <= _LONGEST_INPUT and length * facts.parameters.needed <= _MOST_WORK


def spread_ids(vocabulary: int) -> Tokens:
    """Return both ends of a vocabulary and one id from each of many equal slices, shuffled. A small one is whole."""
    chance = random.Random(0)
    slices = vocabulary if vocabulary <= _WHOLE_VOCABULARY else _SAMPLED_IDS
    edges = sorted({vocabulary * part // slices for part in range(slices + 1)})
    ids = {chance.randrange(start, stop) for start, stop in itertools.pairwise(edges)}
    ids.update(range(min(_IDS_AT_EACH_END, vocabulary)))
    ids.update(range(max(0, vocabulary - _IDS_AT_EACH_END), vocabulary))
    return tuple(chance.sample(sorted(ids), len(ids)))


def in_rows(ids: Tokens, width: int) -> list[Tokens]:
    """Return the ids in rows of at most `width`, and of at least one."""
    width = max(1, width)
    return [ids[start : start + width] for start in range(0, len(ids), width)]


def row_lengths(width: int, padding: Padding) -> list[int]:
    """Return how many real positions each row has."""
    return [width - left - right for left, right in padding]


@dataclass(frozen=True)
class ProbeMaker(ABC):
    """Makes one model's probes. There is a subclass for each kind of pipeline, which `makers.probe_maker` chooses.

    A group's method returns its probes before they are fitted to the artifact's limits. It raises NotApplicable,
    with the reason, if the artifact can take none of them.
    """

    facts: Facts
    limits: Limits
    # The length of the longest probes.
    reach: int = 0
    traits: ExportTraits = field(default_factory=ExportTraits)
    # The seed of the drawn shapes.
    seed: int = 0

    # Single probes, from which the groups are made.

    @abstractmethod
    def batch(
        self,
        name: str,
        width: int,
        padding: Padding = ONE_ROW,
        steps: Sequence[int] = (),
        offset: int = 0,
        keep: int = 16,
    ) -> Probe:
        """Return a probe with one row of `width` for each entry of `padding`. Another `offset` gives other contents.

        A decoder gets the rows in a first step and then `steps`, and keeps the whole logits of `keep` positions.
        """

    @abstractmethod
    def whole(self, name: str, items: Sequence[Item], keep: int | None = None, among: int = 1) -> Probe:
        """Return a probe that takes these inputs through every stage, with their replies forced on a decoder.

        A decoder keeps the whole logits of `keep` positions. Without that, `among` probes share MOST_KEPT_VALUES.
        """

    @abstractmethod
    def answered(self, items: Iterable[Item], tokens: int = LONGEST_REPLY) -> list[Probe]:
        """Return a probe for each input by itself, answered as in service: a decoder generates up to `tokens`."""

    @abstractmethod
    def smallest(self) -> Probe:
        """Return a small probe that runs every stage."""

    @abstractmethod
    def watched(self) -> list[Probe]:
        """Return the probes whose answers a baseline keeps, starting with one for each of the user's inputs.

        Only the reference gets them, so they are fitted to it.
        """

    @abstractmethod
    def _feeding_ids(self, name: str, choose: ChooseIds) -> list[Probe]:
        """Return probes that feed every chosen id to each embedding, in rows so short that no limit cuts any off."""

    @abstractmethod
    def _longest(self) -> list[Probe]:
        """Return probes in which each free size of the inputs is `reach`."""

    @abstractmethod
    def _for_other_outputs(self, probe: Probe) -> list[Probe]:
        """Return copies of a probe that compare the artifact's outputs beside its main one."""

    @property
    @abstractmethod
    def _passage(self) -> Tokens:
        """The text that rows are cut from."""

    @property
    def takes_tokens(self) -> bool:
        """Whether any stage is fed token ids."""
        return True

    def with_ids(self, ids: Sequence[int]) -> list[Probe]:
        """Return probes that feed those of these ids which are in a vocabulary. There are none if none is."""
        if not self.takes_tokens:
            return []
        return self._feeding_ids("chosen ids", lambda vocabulary: tuple(each for each in ids if each < vocabulary))

    def for_artifact(self, probe: Probe) -> Probe:
        """Return the probe inside the artifact's limits, and aimed at the outputs that the artifact has."""
        fitted = replace(probe.fit(self.limits), transforms=self.traits.transforms)
        if not fitted.output:
            fitted = replace(fitted, output=self._main_output(fitted))
        if fitted.output == "sentence_embedding":
            # Pooling takes the first column for the first token, so it is not held to padding on the left.
            fitted = replace(fitted, name=fitted.name.removeprefix("left "), left=False)
        return fitted

    def _main_output(self, probe: Probe) -> str:
        """Return the output that a probe compares unless it names one. "" is the usual output of its last stage."""
        return self.traits.main

    def _cheapened(self, probes: list[Probe]) -> list[Probe]:
        """Return the probes, changed to skip any run of a costly stage that would show nothing new."""
        return probes

    # The groups.

    def group(self, name: str) -> list[Probe]:
        """Return the probes of the group with this name."""
        return self.groups()[name]()

    def groups(self) -> dict[str, Callable[[], list[Probe]]]:
        """Return the method that makes each group which the artifact is fed, by the group's name."""
        return {
            "text": self.text,
            "inputs": self.inputs,
            "vocabulary": self.vocabulary,
            "special": self.special,
            "degenerate": self.degenerate,
            "long": self.long,
            "far": self.far,
            "repeated": self.repeated,
            "outputs": self.outputs,
            "prompts": self.prompts,
            "decode": self.decode,
            "chunks": self.chunks,
            "empty": self.empty,
            "windows": self.windows,
            "padded_decode": self.padded_decode,
            "idle": self.idle,
            "reordered": self.reordered,
            "stepwise": self.stepwise,
            "growing": self.growing,
            "edges": self.edges,
            "padded": self.padded,
            "batched": self.batched,
            "drawn": self.drawn,
            "natural": self.natural,
            "scored": self.scored,
            "own_scored": self.own_scored,
        }

    def text(self) -> list[Probe]:
        """Return natural input, multilingual text, and pairs of texts."""
        samples = self.facts.samples
        probes = [self.natural()[0]]
        for number, item in enumerate(samples.multilingual, 1):
            probes.append(self.whole(f"multilingual text {number}", [item], keep=4))
        for item in samples.pairs:
            probes.append(self.whole("a pair of texts", [item], keep=4))
        if self._ranked:
            probes.append(self.whole("queries with their passages", self._ranked))
        return probes

    def inputs(self) -> list[Probe]:
        """Return a probe for each of the user's inputs."""
        own = self.facts.samples.own
        probes = []
        for item in own:
            probe = self.whole(f"your input {item.name}", [item], among=len(own))
            probes.append(replace(probe, label=item.label, origin=item.origin))
        return probes

    def vocabulary(self) -> list[Probe]:
        """Return rows of ids from every part of the vocabulary."""
        self._require_tokens()
        return self._feeding_ids("ids from the whole vocabulary", spread_ids)

    def special(self) -> list[Probe]:
        """Return rows that hold every special and added token."""
        self._require_tokens()
        return self._feeding_ids("special and added tokens", self._special_ids)

    @abstractmethod
    def degenerate(self) -> list[Probe]:
        """Return inputs with no variety: one token repeated, a blank image, silence. They make norms divide by 0."""

    def long(self) -> list[Probe]:
        """Return the longest inputs within `reach`."""
        return self._longest()

    def far(self) -> list[Probe]:
        """Return probes that go up to the model's own limit, or none if that would cost too much."""
        self._require_tokens()
        limit = self.limits.max_length
        if limit is None or limit <= self.reach:
            raise NotApplicable("it states no limit that other probes do not reach")
        return self._up_to(limit)

    def repeated(self) -> list[Probe]:
        """Return a probe that is fed twice, to see that one call leaves nothing behind for the next."""
        return [self.batch("a repeated call", 9, steps=[1])]

    def outputs(self) -> list[Probe]:
        """Return probes of the outputs beside the main one: at length 1, on natural input, and with padding."""
        if not self.traits.outputs:
            raise NotApplicable("it has no other output of known meaning")
        shapes = [self.batch("one token", 1), self.batch("natural input", 96), *self._padded_batches()]
        return [probe for shape in shapes for probe in self._for_other_outputs(shape)]

    def edges(self) -> list[Probe]:
        """Return probes with 1 on each axis, and with sizes far from the traced ones."""
        return self._cheapened(self._edge_shapes())

    def padded(self) -> list[Probe]:
        """Return batches whose rows are padded differently."""
        self._require_padding()
        return self._padded_rows()

    def batched(self) -> list[Probe]:
        """Return batches whose rows must each get the answer that they get alone."""
        self._require_padding()
        # An encoder counts positions from the first column, so padding on the left rightly changes its answer.
        return [probe for probe in self._padded_rows() if not probe.left]

    def drawn(self) -> list[Probe]:
        """Return probes whose batch size, length, padding and steps are drawn from the seed."""
        from exportgate.probes.shapes import draw_shapes

        chance = random.Random(self.seed)
        probes = []
        for number, shape in enumerate(draw_shapes(self.seed), 1):
            name = f"drawn case {number} of seed {self.seed}"
            offset = chance.randrange(len(self._passage) or _OFFSETS_WITHOUT_TEXT)
            probes.append(self.batch(name, sum(shape.steps), shape.padding, shape.steps, offset, keep=4))
        return self._cheapened(probes)

    def natural(self) -> list[Probe]:
        """Return all the natural input, in batches as large as the artifact takes."""
        items = self.facts.samples.natural
        size = self.limits.max_batch or len(items)
        if self.limits.padding == "none":
            size = 1
        return [self.whole("natural input", items[start : start + size]) for start in range(0, len(items), size)]

    def scored(self) -> list[Probe]:
        """Return the built-in inputs on which the model's own answers are scored."""
        return self.answered(self.facts.samples.builtin + self._ranked)

    def own_scored(self) -> list[Probe]:
        """Return the user's inputs, as they are scored."""
        return self.answered(self.facts.samples.own)

    def graded(self) -> list[Probe]:
        """Return a probe for each of the user's inputs, whose answer is held against its label."""
        return self.answered(self.facts.samples.own)

    # The groups that only a pipeline with a decoder has. `GeneratingProbeMaker` makes them.

    def prompts(self) -> list[Probe]:
        """Return prompts from which a few tokens are generated."""
        raise _generates_nothing()

    def decode(self) -> list[Probe]:
        """Return probes that feed one token in each step after a prompt."""
        raise _generates_nothing()

    def chunks(self) -> list[Probe]:
        """Return probes that feed several tokens in each step after a prompt."""
        raise _generates_nothing()

    def empty(self) -> list[Probe]:
        """Return a probe that feeds one token in each step from the very first."""
        raise _generates_nothing()

    def windows(self) -> list[Probe]:
        """Return probes that decode across each window and RoPE switch, and up to `reach`."""
        raise _generates_nothing()

    def padded_decode(self) -> list[Probe]:
        """Return probes that decode with padding in the cache."""
        raise _generates_nothing()

    def idle(self) -> list[Probe]:
        """Return a prompt, then that prompt with steps of padding, which must leave recurrent state as it is."""
        return []

    def reordered(self) -> list[Probe]:
        """Return a probe whose rows swap and share their caches before its last step."""
        raise _generates_nothing()

    def stepwise(self) -> list[Probe]:
        """Return probes in several steps, whose rows must each get the answer that they get in one."""
        raise _generates_nothing()

    def growing(self) -> list[Probe]:
        """Return a probe whose last steps must only add to the cache."""
        raise _generates_nothing()

    # Lengths that the artifact's graphs treat specially. `thresholds.py` chooses them.

    def is_untried_length(self, size: int) -> bool:
        """Return whether a threshold at `size` needs probes: inputs can be longer, and no other probe aims at it."""
        limit = self.limits.max_length
        return self.takes_tokens and (limit is None or size < limit)

    def affords_length(self, size: int) -> bool:
        """Return whether two rows of about `size` are cheap enough to feed."""
        return size < self.reach or is_affordable(self.facts, 2 * size)

    def few_rows(self) -> Probe:
        """Return the short rows that a batch of any size is made of."""
        return self.batch("", 6, [self.padded_by(pads) for pads in range(4)], steps=[1])

    def affords_batch(self, count: int) -> bool:
        """Return whether a batch of this many short rows is cheap enough to feed."""
        return is_affordable(self.facts, count * self.few_rows().rows([0]).size)

    def around_length(self, size: int) -> dict[str, list[Probe]]:
        """Return probes just below, at and just above a length, by the name of the group that they join."""
        edges = []
        padded = []
        for width in (size - 1, size, size + 1):
            edges.append(self.batch(f"a row of {width} tokens", width))
            pads = width - min(_SHORT_ROW, width // 2)
            padded.append(self.batch(f"a short row padded to {width}", width, [self.padded_by(pads)]))
        padded.append(self.padded_past(size))
        return {"edges": self._cheapened(edges), "padded": self._cheapened(padded)}

    def padded_past(self, size: int) -> Probe:
        """Return a row that is longer than `size`, beside a short one whose padding goes past `size`."""
        width = min(size + BEYOND, self.limits.max_length or size + BEYOND)
        short = max(1, (width - size) // 2)
        return self.batch(f"padding past {size} tokens", width, [(0, 0), self.padded_by(width - short)], steps=[1, 1])

    def padded_by(self, pads: int) -> tuple[int, int]:
        """Return a row's left and right padding, with the pads on the side where only the mask keeps them out."""
        return 0, pads

    # What the probes cover.

    def crossed(self) -> list[str]:
        """Return the windows and switches in the config that some probe crosses, in words."""
        return []

    def not_reached(self) -> list[str]:
        """Return what the model has that no probe reaches, in words."""
        limit = self.limits.max_length or 0
        if self.takes_tokens and limit > self.reach and not self._up_to(limit):
            return [f"positions {self.reach + 1} to {limit}"]
        return []

    # Steps that several groups share.

    @property
    def _ranked(self) -> tuple[Item, ...]:
        """The queries with their passages, if the artifact takes pairs of texts."""
        return self.facts.samples.ranked if self.limits.pairs else ()

    @property
    def _width_of_id_rows(self) -> int:
        return min(_LONGEST_ROW_OF_IDS, self.reach)

    def _special_ids(self, vocabulary: int) -> Tokens:
        """Return the special and added ids inside a vocabulary, or id 0 if there are none."""
        return tuple(token for token in self.facts.special_ids if token < vocabulary) or (0,)

    def _up_to(self, limit: int) -> list[Probe]:
        """Return probes that reach the position `limit`, or none if they would cost too much."""
        if not is_affordable(self.facts, limit):
            return []
        return replace(self, reach=limit)._longest()

    def _two_tokens(self) -> Probe:
        return self.batch("two tokens", 2)

    def _edge_shapes(self) -> list[Probe]:
        return [
            self.batch("one token", 1),
            self._two_tokens(),
            self.batch("a batch of single tokens", 1, [(0, 0)] * 3),
            self.batch("a large batch", 5, [(0, 0)] * 17, [1]),
            self.batch("a long batch", 150, [(0, 0), (31, 0)], [70, 1]),
        ]

    def _padded_batches(self) -> list[Probe]:
        return [
            self.batch("left padding", 30, [(7, 0), (0, 0), (29, 0)]),
            self.batch("right padding", 30, [(0, 11), (0, 0), (0, 29)]),
            self.batch("padding past the longest row", 21, [(3, 9), (12, 1)]),
        ]

    def _padded_rows(self) -> list[Probe]:
        """Return the probes of the groups `padded` and `batched`."""
        return self._cheapened(self._padded_batches())

    def _require_tokens(self) -> None:
        if not self.takes_tokens:
            raise NotApplicable("it takes no tokens")

    def _require_padding(self) -> None:
        if self.limits.padding == "none":
            raise NotApplicable("it takes no padding")


def _generates_nothing() -> NotApplicable:
    return NotApplicable("it generates nothing")
