"""The samples that a budget is judged on: the usual one, and a larger one for when that cannot tell."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from exportgate.core.digests import code_digest
from exportgate.core.limits import Limits
from exportgate.pipelines.items import Item, query_of
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.probes import further_inputs, judging_reader
from exportgate.probes.judging_reader import JudgingText
from exportgate.probes.makers import probe_maker
from exportgate.probes.probe_maker import MOST_KEPT_VALUES
from exportgate.run.prepared_model import remembered
from exportgate.run.run import CellRun
from exportgate.scoring.scores import Passage, Scored, score_passages

T = TypeVar("T")
# At how many positions of the user's own texts a language model is scored, at most.
_MOST_POSITIONS = 20_000


def samples(run: CellRun, probes: Sequence[Probe]) -> Iterator[Scored]:
    """The score on a group of probes' kind of input, and then on more of it, if there is more."""
    answers, builtin = run.answers, tuple(probes) == run.answers.probes.scored
    first, reads_on = answers.scored(probes), answers.source.task.head.reads_on
    if builtin and reads_on:
        yield from (_with_errors(each, first) for each in _on_judging_texts(run, probes[0], first))
        return
    yield first
    if reads_on:
        yield from (_with_errors(each, first) for each in _at_more_positions(run, probes, first))
    elif builtin and (more := _further_probes(run, probes[0])):
        yield answers.scored([*probes, *more])


def _with_errors(score: Scored, first: Scored) -> Scored:
    """Errors in the logits are known only where those were kept."""
    return replace(score, values={**first.values, **score.values})


def _on_judging_texts(run: CellRun, like: Probe, first: Scored) -> Iterator[Scored]:
    """`like` is the natural passage, so it is as long as the artifact takes, or longer than any of the texts."""
    source = run.answers.source
    assert like.plan
    arguments = source.checkpoint, source.facts.decoder
    every = _remembered(run, "texts", tuple[JudgingText, ...], judging_reader.read_judging_texts, *arguments)
    images = [each for each in first.passages if each.kind == "pictures"]
    for chosen in dict.fromkeys([tuple(judging_reader.first_sample(every)), every]):
        pieces = [(text, *piece) for text in chosen for piece in text.pieces(like.plan.width)]
        probes = [
            replace(like, name=f"the text {text.label[:40]!r}", plan=TokenPlan.of(ids, keep=len(ids)))
            for text, ids, _ in pieces
        ]
        found = zip(pieces, run.answers.losses(probes), strict=True)
        passages = [Passage(text.kind, text.label, ids, losses.since(start)) for (text, ids, start), losses in found]
        yield score_passages([*passages, *images])


def _at_more_positions(run: CellRun, probes: Sequence[Probe], first: Scored) -> Iterator[Scored]:
    """Of many or long inputs, the first score has only some positions."""
    decoder = run.answers.source.facts.decoder
    assert decoder
    keep = min(MOST_KEPT_VALUES // decoder.vocabulary, _MOST_POSITIONS // len(probes))
    if any(probe.plan and probe.plan.keep < min(keep, probe.plan.width) for probe in probes):
        found = run.answers.losses([replace(each, plan=each.plan and replace(each.plan, keep=keep)) for each in probes])
        yield score_passages([replace(each, losses=losses) for each, losses in zip(first.passages, found, strict=True)])


def _further_probes(run: CellRun, like: Probe) -> list[Probe]:
    source = run.answers.source
    facts, decoder = source.facts, source.facts.decoder
    limits = run.artifact.limits.within(Limits(max_length=facts.max_length, cache=not decoder or decoder.incremental))
    # Making them loads the model.
    run.unload()
    items = _remembered(run, "inputs", tuple[Item, ...], further_inputs.further_inputs, source)
    probes = probe_maker(facts, limits).answered(item for item in items if limits.pairs or not query_of(item))
    return [replace(probe.fit(limits), output=like.output, transforms=like.transforms) for probe in probes]


def _remembered(run: CellRun, name: str, kind: type[T], work: Callable[..., T], *arguments: object) -> T:
    model, parts = (
        run.model,
        [type(part).__name__ for part in (run.model.source.task.modality, run.model.source.task.head)],
    )
    code = code_digest(Path(work.__code__.co_filename))
    recipe = {**model.identity, "code": [model.code, code], "inputs": model.inputs_digest, "as": parts}
    read = partial(run.launcher.run, f"reading the {name} to score", work, *arguments)
    return remembered(run.run_config.store, name, kind, recipe, read, run.reference.others)
