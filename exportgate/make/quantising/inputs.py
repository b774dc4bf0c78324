"""The inputs that calibrate and those that try a plan. None of them is among those that judge."""

import itertools
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.make.quantising.builtin import builtin_inputs
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import Item, MediaItem, PromptItem, digest_of, ids_of, query_of
from exportgate.pipelines.token_plan import PAD
from exportgate.probes.makers import probe_maker
from exportgate.samples import texts
from exportgate.tasks.modalities.prompts import Prompts


@dataclass(frozen=True)
class _Amounts:
    inputs: int
    tokens: int
    reply: int
    # Of each half of those that are held back: how many tokens, where an image or a recording counts as 64.
    held: int


_USUAL, _FEW = _Amounts(512, 256, 32, 2048), _Amounts(48, 96, 8, 512)
# Under this many parameters a model has seen enough after few and short inputs.
_SMALL = 5_000_000


@dataclass(frozen=True)
class Inputs:
    # The model with these as its own inputs.
    source: SourceModel
    # Most of them round the weights. The others are held back: half to search with, and half to confirm.
    fitted: tuple[Item, ...]
    searched: tuple[Item, ...]
    confirming: tuple[Item, ...]
    # Of our own texts, by their labels.
    kinds: Mapping[str, str]
    longest_reply: int
    notes: tuple[str, ...]

    def with_replies(self, items: Sequence[Item]) -> Iterator[Item]:
        """What has to be answered gets the model's own answer, to be forced on it."""
        facts, reference = self.source.facts, cache(self.source.reference)
        limits = Limits(max_length=facts.max_length, cache=bool(facts.decoder and facts.decoder.incremental))
        for item in items:
            if facts.decoder and (facts.encoder or min(item.opening) < PAD):
                (probe,) = probe_maker(facts, limits).answered([item], self.longest_reply)
                item = replace(item, reply=tuple(reference().answer(probe.fit(limits)).labels.tolist()))
            yield item


@contextmanager
def calibration_inputs(judged: SourceModel, own: Path | None) -> Iterator[Inputs]:
    """The user's `own`, or else ours. Their files last as long as the block."""
    most = _FEW if judged.facts.parameters.needed < _SMALL and not own else _USUAL
    with tempfile.TemporaryDirectory() as scratch:
        source, kinds = _studied(judged, own, Path(scratch), most)
        known, read = {_content(item) for item in _judging(judged.facts.samples)}, source.facts.samples.own
        if not (given := [item for item in read if _content(item) not in known]):
            raise GateError(
                f"all of {own or 'the built-in calibration'} is also judged, which would flatter the result. "
                "Give `calibration` other inputs than `inputs`."
            )
        dropped = len(read) - len(given) if own else 0
        notes = [f"{dropped} calibration inputs are left out, since they also judge"] * bool(dropped)
        longest = min(most.tokens, judged.facts.max_length or most.tokens)
        pieces = [piece for item in dict.fromkeys(given) for piece in _pieces(item, longest, whole=bool(own))]
        # A query's passages stay together, to be ranked.
        units = [list(group) for _, group in itertools.groupby(pieces, lambda item: query_of(item) or id(item))]
        if own:
            # A file may be sorted by kind, and only its beginning may be needed.
            random.Random(0).shuffle(units)
        # An image or a recording is worth many tokens to the weights, and only one answer to a score.
        every = 2 if digest_of(given[0]) else 3
        fitted = [item for n, unit in enumerate(units[: most.inputs], 1) if n % every for item in unit]
        halves = (_up_to(most.held, units[first - 1 :: 2 * every]) for first in (every, 2 * every))
        labels = {item.label: kind for item, kind in zip(read, kinds, strict=False)}
        yield Inputs(source, tuple(fitted), next(halves), next(halves), labels, most.reply, tuple(notes))


def _studied(judged: SourceModel, own: Path | None, scratch: Path, most: _Amounts) -> tuple[SourceModel, list[str]]:
    from exportgate.models.pytorch.study import study
    from exportgate.sources.pretrained import load_tokenizer

    checkpoint, facts = judged.checkpoint, judged.facts
    if not own and type(judged.task.modality) is Prompts and facts.decoder:
        tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
        if tokenizer is None or tuple(tokenizer(texts.PASSAGE)["input_ids"]) != facts.decoder.passage:
            # It cannot read our text, and is judged on random ids too.
            rows = (random.Random(seed).choices(range(facts.decoder.vocabulary), k=96) for seed in range(72))
            items = tuple(PromptItem("random ids", own=True, opening=tuple(row)) for row in rows)
            return replace(judged, facts=replace(facts, samples=replace(facts.samples, own=items))), []
    path, kinds = (own, []) if own else builtin_inputs(judged, scratch, most.inputs)
    try:
        return replace(judged, facts=study(judged.task, checkpoint, path), inputs=path), kinds
    except GateError as error:
        raise GateError(str(error).replace("`inputs`", "`calibration`")) from None


def _judging(samples: Samples) -> Iterator[Item]:
    groups = (value for name, value in vars(samples).items() if name != "calibration" and isinstance(value, tuple))
    return (item for group in groups for item in group if isinstance(item, Item))


def _content(item: Item) -> object:
    return digest_of(item) or ids_of(item) or (item.opening, item.seed if isinstance(item, MediaItem) else 0)


def _pieces(item: Item, longest: int, whole: bool) -> Iterator[Item]:
    """Only a decoder's plain text can be cut into several."""
    if ids_of(item) or digest_of(item) or min(item.opening, default=PAD) <= PAD:
        yield item.cut(longest)
    else:
        starts = range(0, max(1, len(item.opening) - 1) if whole else 1, longest)
        yield from (replace(item, opening=item.opening[start : start + longest]) for start in starts)


def _up_to(tokens: int, units: Sequence[Sequence[Item]]) -> tuple[Item, ...]:
    sizes = (sum(64 if digest_of(item) else len(ids_of(item) or item.opening) for item in unit) for unit in units)
    before = itertools.accumulate(sizes, initial=0)
    return tuple(item for unit, count in zip(units, before, strict=False) if count < tokens for item in unit)
