"""What the probes of all pipelines with a decoder have in common: generation, and steps through the cache."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from exportgate.core.errors import NotApplicable
from exportgate.pipelines.facts import DecoderFacts, Tokens
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import PROBABILITIES
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import LONGEST_STEP, PAD, TokenPlan, is_image
from exportgate.probes.probe_maker import (
    BEYOND,
    MOST_KEPT_VALUES,
    ONE_ROW,
    ChooseIds,
    Padding,
    ProbeMaker,
    in_rows,
    row_lengths,
)

# Each row starts this much further into the passage than the row before, so that rows differ.
ROW_OFFSET = 37
# How many built-in prompts, and how many of the user's, are generated from; and how many tokens from each.
_PROMPTS = 4
_NEW_TOKENS = 24
# The most tokens in the probe that has gaps in its positions, and how many in a row have no gap between them.
_GAPPED_WIDTH = 96
_GAPLESS_RUN = 3


def plan_in_steps(rows: Sequence[Tokens], steps: Sequence[int] = (), keep: int = 16) -> TokenPlan:
    """Return a plan that ends in `steps`. A long beginning is fed in pieces, with every image in the first."""
    image_columns = [column for row in rows for column, token in enumerate(row) if is_image(token)]
    shortest_first_step = max(image_columns, default=0) + 1
    width = max(len(row) for row in rows)
    pieces = (width - sum(steps) - shortest_first_step) // LONGEST_STEP
    return TokenPlan.of(*rows, last_steps=[*[LONGEST_STEP] * pieces, *steps], keep=keep)


def cycled(passage: Tokens, start: int, count: int) -> Tokens:
    """Return `count` tokens of a passage that repeats without end, which makes a trained model attend far back."""
    return tuple(itertools.islice(itertools.cycle(passage), start, start + count))


def _with_whole_prompt(probe: Probe) -> Probe:
    """Return the probe with the pieces that `plan_in_steps` made of its beginning joined into one step."""
    assert probe.plan
    first, *later = probe.plan.steps
    while later and later[0] == LONGEST_STEP:
        first += later.pop(0)
    return probe.with_plan(steps=(first, *later))


class GeneratingProbeMaker(ProbeMaker):
    """Makes the groups that need a decoder."""

    @property
    def _decoder(self) -> DecoderFacts:
        assert self.facts.decoder
        return self.facts.decoder

    @property
    def _passage(self) -> Tokens:
        return self._decoder.passage

    @abstractmethod
    def _row_tokens(self, count: int, row: int = 0, offset: int = 0) -> Tokens:
        """Return natural text for one row of the decoder's batch."""

    @abstractmethod
    def _decoder_alone(self, name: str, width: int, padding: Padding = ONE_ROW, steps: Sequence[int] = ()) -> Probe:
        """Return a probe as `batch` does, for which no stage runs but the decoder."""

    @abstractmethod
    def _decoding_to_reach(self) -> Probe:
        """Return a probe of `reach` tokens whose last few go through the cache."""

    def prompts(self) -> list[Probe]:
        samples = self.facts.samples
        return self.answered([*samples.builtin[:_PROMPTS], *samples.own[:_PROMPTS]], _NEW_TOKENS)

    def long(self) -> list[Probe]:
        # One long row shows both sides of a window. A RoPE switch changes every position once the length is past it,
        # so each side of that needs a row of its own.
        switches = [size for size, kind in self._decoder.boundaries if kind != "window"]
        lengths = [length for size in switches for length in (size, size + 1) if length < self.reach]
        around_switches = [self.batch(f"a prompt of {length} tokens", length, keep=32) for length in lengths]
        return [*around_switches, *self._longest()]

    def decode(self) -> list[Probe]:
        self._require_cache()
        return [self._decoder_alone("one token per step", 33, steps=[1] * 16)]

    def chunks(self) -> list[Probe]:
        self._require_cache()
        if self.limits.chunks == "none":
            raise NotApplicable("it takes one token per cached step")
        return [
            self._decoder_alone("several tokens per step", 64, steps=[2, 7, 1, 30, 3]),
            self._decoder_alone("several tokens per step, in a batch", 20, [(0, 0)] * 3, [4, 9]),
        ]

    def empty(self) -> list[Probe]:
        self._require_cache()
        return [self._decoder_alone("from an empty cache", 6, steps=[1] * 6)]

    def windows(self) -> list[Probe]:
        self._require_cache()
        probes = []
        for size, kind in self._decoder.boundaries:
            if 3 < size < self.reach:
                probes += self._across(size, f"the {kind} at {size}")
        return [*probes, self._decoding_to_reach()]

    def padded_decode(self) -> list[Probe]:
        self._require_cache()
        self._require_padding()
        return [
            self._decoding_after_padding(),
            self._decoder_alone("a first step that is all padding", 9, [(4, 0), (0, 0)], [3, 1, 1, 1]),
        ]

    def idle(self) -> list[Probe]:
        # Only our own exports promise that a step of padding leaves the state alone. Others need that only for
        # padding on the left, where their logits show it.
        if not (self._decoder.replaces_state and self.traits.cache and self.limits.cache):
            return []
        probes = [self._decoder_alone("a prompt", 6)]
        for size in (1, 3):
            probes.append(self._decoder_alone(f"a step of {size} pads", 6 + size, [(0, size)], [size]))
        return probes

    def reordered(self) -> list[Probe]:
        self._require_cache()
        if self.limits.max_batch == 1:
            raise NotApplicable("it takes one row at a time")
        if not self.limits.reorder:
            raise NotApplicable("it keeps its cache inside and takes no beam_idx")
        probe = self._decoder_alone("reordered rows", 14, [(0, 0), (4, 0), (2, 0)], [1, 1])
        return [probe.with_plan(reorder=(2, 0, 0))]

    def stepwise(self) -> list[Probe]:
        self._require_cache()
        mixed = self._decoder_alone("steps of mixed size", 40, steps=[1, 1, 5, 1, 9, 1])
        return [mixed, self._decoding_after_padding()]

    def is_untried_length(self, size: int) -> bool:
        # A graph's constant for a window or switch may be one off from the config's.
        is_in_config = any(abs(size - boundary) <= 1 for boundary, _ in self._decoder.boundaries)
        return not is_in_config and super().is_untried_length(size)

    def affords_length(self, size: int) -> bool:
        return super().affords_length(size) and (size < self.reach or self._fits_one_step(size + BEYOND))

    def around_length(self, size: int) -> dict[str, list[Probe]]:
        groups = super().around_length(size)
        # The cache and the mask each reach the length in one of the single steps.
        singles = min(5, size + 2)
        groups["windows"] = [
            self._decoder_alone(f"decoding across {size} tokens", size + 3, steps=[1] * singles),
            self._decoder_alone(f"a step of {size + 1} tokens on a cache", size + 4, steps=[size + 1]),
        ]
        if not self._fits_one_step(size + BEYOND):
            return groups
        return {name: [_with_whole_prompt(probe) for probe in probes] for name, probes in groups.items()}

    def _fits_one_step(self, length: int) -> bool:
        """Return whether the logits of a step of this length are few enough to hold at once."""
        return length <= LONGEST_STEP or length * self._decoder.vocabulary <= MOST_KEPT_VALUES

    def crossed(self) -> list[str]:
        return [f"{kind} at {size}" for size, kind in self._decoder.boundaries if size < self.reach]

    def not_reached(self) -> list[str]:
        unreached = super().not_reached()
        longest = self.facts.max_length
        for size, kind in self._decoder.boundaries:
            # Only dynamic RoPE lets a model go on past its stated length.
            can_be_crossed = longest is None or size < longest or "dynamic" in kind
            if size >= self.reach and can_be_crossed:
                unreached.append(f"{kind} at {size}")
        return unreached

    def _require_cache(self) -> None:
        if not self.limits.cache:
            raise NotApplicable("it has no cache")

    def _plan(self, width: int, padding: Padding, steps: Sequence[int], offset: int, keep: int) -> TokenPlan:
        """Return the decoder's part of `batch`."""
        rows = []
        for row, length in enumerate(row_lengths(width, padding)):
            left, right = padding[row]
            rows.append((PAD,) * left + self._row_tokens(length, row, offset) + (PAD,) * right)
        return plan_in_steps(rows, steps, keep)

    def _forced_replies(self, items: Sequence[Item], keep: int | None, among: int) -> TokenPlan:
        """Return the decoder's part of `whole`."""
        rows = [(item.opening + item.reply)[: self.limits.max_length] for item in items]
        share = MOST_KEPT_VALUES // self._decoder.vocabulary // among
        return plan_in_steps(rows, keep=keep or max(2, share))

    def _generated_reply(self, item: Item, tokens: int) -> TokenPlan:
        """Return the decoder's part of `answered`."""
        return replace(plan_in_steps([item.opening]), generate=tokens)

    def _plans_of_ids(self, choose: ChooseIds) -> list[TokenPlan]:
        """Return plans that feed the chosen ids to the decoder, each after a few tokens of natural text."""
        width = self._width_of_id_rows
        lead = self._row_tokens(min(4, width // 4))
        rows = in_rows(choose(self._decoder.vocabulary), width - len(lead))
        return [plan_in_steps([lead + ids]) for ids in rows]

    def _for_other_outputs(self, probe: Probe) -> list[Probe]:
        """Probabilities take the place of the logits. Hidden states and log-probabilities come beside them."""
        probes = []
        if PROBABILITIES in self.traits.outputs:
            probes.append(replace(probe, output=PROBABILITIES))
        layer = self._decoder.layers - 1 if self.traits.layer is None else self.traits.layer
        names = [name for name in self.traits.outputs if name != PROBABILITIES]
        beside = tuple(f"hidden.{layer}" if name == "hidden" else name for name in names)
        if beside:
            probes.append(probe.with_plan(outputs=beside))
        return probes

    def _two_tokens(self) -> Probe:
        return self.batch("one token on a cache of one", 2, steps=[1])

    def _decoding_after_padding(self) -> Probe:
        return self._decoder_alone("decoding after padding", 24, [(5, 0), (0, 0), (17, 0)], [1] * 6)

    @property
    def _last_steps_to_reach(self) -> list[int]:
        """The steps through the cache that end a row of `reach` tokens."""
        return [6, 1, 1, 1] if self.reach > 9 else [1]

    def _across(self, size: int, boundary: str) -> list[Probe]:
        """Return probes whose prompt ends three tokens before a window or switch, and whose steps cross it."""
        length = min(size + BEYOND, self.reach)
        after_prompt = length - size + 3
        singles = min(6, after_prompt)
        padding = [(min(5, size - 1), 0)]
        return [
            self._decoder_alone(f"decoding across {boundary}", length, steps=[*[1] * singles, after_prompt - singles]),
            self._decoder_alone(f"one step across {boundary}", length, steps=[after_prompt]),
            self._decoder_alone(f"padding and {boundary}", min(length + 5, self.reach), padding, [1, 1]),
        ]

    def _up_to(self, limit: int) -> list[Probe]:
        """Gaps in position_ids reach the limit with few tokens, where both the artifact and the source read them."""
        if not (self.traits.takes_positions and self._decoder.takes_gaps):
            return super()._up_to(limit)
        if not self.traits.takes_gaps:
            return super()._up_to(limit) or [self._starting_late(limit)]
        # There are short runs, so that near and far pairs both occur. Half of the gaps double, and half grow evenly.
        runs = min(_GAPPED_WIDTH, self.reach) // _GAPLESS_RUN
        width = runs * _GAPLESS_RUN
        largest = limit - width
        half = runs // 2
        doubling = [largest >> shift for shift in range(half)]
        even = [largest * part // half for part in range(runs - half)]
        gaps = tuple(gap for gap in sorted(doubling + even) for _ in range(_GAPLESS_RUN))
        return [self.batch(f"positions up to {limit}", width, steps=[1, 1], keep=32).with_plan(gaps=gaps)]

    def _starting_late(self, limit: int) -> Probe:
        """Return a short row that ends at the limit. It shows far positions, but no far distances between them."""
        width = min(_GAPPED_WIDTH, self.reach)
        probe = self.batch(f"the last positions before {limit}", width, steps=[1, 1], keep=32)
        return probe.with_plan(gaps=(limit - width,) * width)
