"""The inputs that calibrate, and those that are held back to try a mix on. None of them is among those that judge."""

import itertools
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.make.quantising.builtin import write_builtin_inputs
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import Item, MediaItem, PromptItem, digest_of, ids_of, query_of
from exportgate.pipelines.token_plan import PAD
from exportgate.probes.makers import probe_maker
from exportgate.samples import texts
from exportgate.tasks.modalities.prompts import Prompts


@dataclass(frozen=True)
class _Amounts:
    """The most that calibration uses."""

    inputs: int
    input_tokens: int
    reply_tokens: int
    # In each of the two sets that are held back.
    held_back_tokens: int


_USUAL_AMOUNTS = _Amounts(inputs=512, input_tokens=256, reply_tokens=32, held_back_tokens=2048)
# A model with fewer parameters than this has seen enough after few and short inputs.
_SMALL_MODEL = 5_000_000
_SMALL_AMOUNTS = _Amounts(inputs=48, input_tokens=96, reply_tokens=8, held_back_tokens=512)
# What an image or a recording counts as among the tokens that are held back.
_TOKENS_PER_FILE = 64
# A module's rows must be enough to fit on, to search with and to confirm with.
_FEWEST_HELD_OUT = 4
# For a model that cannot read our text.
_RANDOM_PROMPTS = 72
_RANDOM_PROMPT_TOKENS = 96

# Inputs that stay together: a query's passages, which are to be ranked, or else a single input.
_InputGroup = Sequence[Item]


@dataclass(frozen=True)
class CalibrationInputs:
    """A model's calibration inputs, in three sets that share none."""

    # The model, with these as its own inputs.
    source: SourceModel
    # Those by which the weights are rounded.
    fitted: tuple[Item, ...]
    # Those that are held back: to search for a mix with, and to confirm it.
    searched: tuple[Item, ...]
    confirming: tuple[Item, ...]
    # The kind of each built-in text, by its label.
    kinds: Mapping[str, str]
    longest_reply: int
    notes: tuple[str, ...]

    def digest(self) -> str:
        """Return a digest of the inputs by which the weights are rounded."""
        return value_digest([asdict(item) for item in self.fitted])

    def with_replies(self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield the items. Each that has to be answered gets the source's own reply, to be forced on the decoder."""
        facts = self.source.facts
        has_cache = bool(facts.decoder and facts.decoder.incremental)
        limits = Limits(max_length=facts.max_length, cache=has_cache)
        # The reference is loaded only if some item needs it.
        reference = cache(self.source.reference)
        for item in items:
            if not self._needs_reply(item):
                yield item
                continue
            (probe,) = probe_maker(facts, limits).answered([item], self.longest_reply)
            answer = reference().answer(probe.fit(limits))
            yield replace(item, reply=tuple(answer.labels.tolist()))

    def _needs_reply(self, item: Item) -> bool:
        """Return whether a decoder has to answer the item, as it does an encoder's input or a prompt with an image."""
        facts = self.source.facts
        if not facts.decoder:
            return False
        # An image in a prompt is a token below PAD.
        return facts.encoder is not None or min(item.opening) < PAD


@contextmanager
def calibration_inputs(judged: SourceModel, own: Path | None) -> Iterator[CalibrationInputs]:
    """Read the user's `own` calibration inputs, or else the built-in ones, whose files last as long as the block.

    `judged` is the model with the samples that the suites check it on. Inputs that are among those are left out.
    """
    is_small = judged.facts.parameters.needed < _SMALL_MODEL
    amounts = _SMALL_AMOUNTS if is_small and not own else _USUAL_AMOUNTS
    with tempfile.TemporaryDirectory() as scratch:
        source, kinds = _read_inputs(judged, own, Path(scratch), amounts)
        read = source.facts.samples.own
        usable = _not_judged(read, judged.facts.samples)
        if not usable:
            raise GateError(
                f"all of {own or 'the built-in calibration'} is also judged, which would flatter the result. "
                "Give `calibration` other inputs than `inputs`."
            )
        notes = []
        if own and len(usable) < len(read):
            notes.append(f"{len(read) - len(usable)} calibration inputs are left out, since they also judge")

        longest = min(amounts.input_tokens, judged.facts.max_length or amounts.input_tokens)
        groups = _grouped_pieces(usable, longest, keep_all_pieces=bool(own))
        if own:
            # A file may be sorted by kind, and only its beginning may be needed.
            random.Random(0).shuffle(groups)
        # One group in every `period` is held back. An image or a recording is worth many tokens to the weights, and
        # only one answer to a score, so more of those are.
        is_media_file = bool(digest_of(usable[0]))
        period = 2 if is_media_file else 3
        held_back = groups[period - 1 :: period]
        yield CalibrationInputs(
            source,
            fitted=_not_held_back(groups[: amounts.inputs], period),
            searched=_up_to_tokens(held_back[0::2], amounts.held_back_tokens),
            confirming=_up_to_tokens(held_back[1::2], amounts.held_back_tokens),
            kinds={item.label: kind for item, kind in zip(read, kinds, strict=False)},
            longest_reply=amounts.reply_tokens,
            notes=tuple(notes),
        )


def _read_inputs(
    judged: SourceModel, own: Path | None, scratch: Path, amounts: _Amounts
) -> tuple[SourceModel, Sequence[str]]:
    """Return the model with the calibration inputs as its own inputs, and the kind of each that is built in."""
    if own:
        return _with_inputs(judged, own), ()
    if judged.facts.module:
        return _with_held_out_rows(judged), ()
    if _cannot_read_text(judged):
        return _with_random_prompts(judged), ()
    builtin = write_builtin_inputs(judged, scratch, amounts.inputs)
    return _with_inputs(judged, builtin.path), builtin.kinds


def _with_inputs(source: SourceModel, path: Path) -> SourceModel:
    from exportgate.models.pytorch.study import study

    try:
        facts = study(source.task, source.checkpoint, path)
    except GateError as error:
        raise GateError(str(error).replace("`inputs`", "`calibration`")) from None
    if facts.module:
        # No row of this file is scored, so none is held out. Errors keep the scale that the judged rows give them.
        samples = replace(facts.samples, own=facts.samples.own + facts.samples.calibration, calibration=())
        facts = replace(source.facts, samples=samples)
    return replace(source, facts=facts, inputs=path)


def _with_held_out_rows(source: SourceModel) -> SourceModel:
    """Return a module with those rows of its samples that are not scored as its own inputs."""
    samples = source.facts.samples
    if len(samples.calibration) < _FEWEST_HELD_OUT:
        raise GateError(
            f"calibration takes every fourth row of `inputs`, and needs {_FEWEST_HELD_OUT} of those. "
            "Save more rows, or name a file of others as `calibration`."
        )
    samples = replace(samples, own=samples.calibration, calibration=())
    return replace(source, facts=replace(source.facts, samples=samples))


def _cannot_read_text(source: SourceModel) -> bool:
    """Return whether it is a causal model with no usable tokenizer. The suites check such a model on random ids."""
    from exportgate.sources.pretrained import load_tokenizer

    decoder = source.facts.decoder
    if type(source.task.modality) is not Prompts or not decoder:
        return False
    tokenizer = load_tokenizer(source.checkpoint.folder, source.checkpoint.trust_remote_code)
    # The facts hold other ids than the tokenizer's for this passage only if they could not use that tokenizer.
    return tokenizer is None or tuple(tokenizer(texts.PASSAGE)["input_ids"]) != decoder.passage


def _with_random_prompts(source: SourceModel) -> SourceModel:
    facts = source.facts
    assert facts.decoder
    prompts = []
    for seed in range(_RANDOM_PROMPTS):
        ids = random.Random(seed).choices(range(facts.decoder.vocabulary), k=_RANDOM_PROMPT_TOKENS)
        prompts.append(PromptItem("random ids", own=True, opening=tuple(ids)))
    samples = replace(facts.samples, own=tuple(prompts))
    return replace(source, facts=replace(facts, samples=samples))


def _not_judged(items: Sequence[Item], judging: Samples) -> list[Item]:
    """Return the items whose content is in none of the samples that judge an artifact."""
    judged_contents = set()
    for name, samples in vars(judging).items():
        if name != "calibration" and isinstance(samples, tuple):
            judged_contents |= {_content(sample) for sample in samples if isinstance(sample, Item)}
    return [item for item in items if _content(item) not in judged_contents]


def _content(item: Item) -> object:
    """Return what the model gets of an item, whatever its label."""
    if digest_of(item):
        return digest_of(item)
    if ids_of(item):
        return ids_of(item)
    seed = item.seed if isinstance(item, MediaItem) else 0
    return item.opening, seed


def _grouped_pieces(items: Sequence[Item], longest: int, keep_all_pieces: bool) -> list[_InputGroup]:
    """Return the distinct items, cut to at most `longest` tokens, with each query's passages in one group."""
    pieces = []
    for item in dict.fromkeys(items):
        pieces += _pieces(item, longest, keep_all_pieces)
    # A piece with no query gets a key of its own, and so a group of its own.
    groups = itertools.groupby(pieces, key=lambda piece: query_of(piece) or id(piece))
    return [list(group) for _, group in groups]


def _pieces(item: Item, longest: int, keep_all: bool) -> list[Item]:
    """Return the item cut to `longest` tokens. With `keep_all`, the rest of a plain prompt follows in pieces."""
    # A plain prompt is only a decoder's tokens: no encoder's text, no file, and no image token.
    is_plain_prompt = not ids_of(item) and not digest_of(item) and min(item.opening, default=PAD) > PAD
    if not is_plain_prompt:
        return [item.cut(longest)]
    # A last piece of one token would predict nothing.
    end = max(1, len(item.opening) - 1) if keep_all else 1
    return [replace(item, opening=item.opening[start : start + longest]) for start in range(0, end, longest)]


def _not_held_back(groups: Sequence[_InputGroup], period: int) -> tuple[Item, ...]:
    """Return the items of all the groups but the last of each `period`."""
    items: list[Item] = []
    for number, group in enumerate(groups, 1):
        if number % period != 0:
            items += group
    return tuple(items)


def _up_to_tokens(groups: Sequence[_InputGroup], wanted: int) -> tuple[Item, ...]:
    """Return the items of as many of the first groups as it takes to have that many tokens."""
    items: list[Item] = []
    tokens = 0
    for group in groups:
        if tokens >= wanted:
            break
        items += group
        tokens += sum(_token_count(item) for item in group)
    return tuple(items)


def _token_count(item: Item) -> int:
    if digest_of(item):
        return _TOKENS_PER_FILE
    return len(ids_of(item) or item.opening)
