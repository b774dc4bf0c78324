"""Holds the graphs that a folder has for serving libraries to the graphs that the other checks run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import CannotLoad, GateError, NotApplicable, NotChecked, Refused
from exportgate.judge.comparing import comparison
from exportgate.judge.evidence import Evidence
from exportgate.judge.tolerances import Tolerances, all_hold, doubts_about, fp32_measures
from exportgate.matrix.schema import Cell, Endpoint, Foreign
from exportgate.metrics.comparison import Comparison
from exportgate.models.clients import openvino_genai
from exportgate.models.graph.extra_graphs import converted_tokenizers_in, is_equipped_with_graphs
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import Feed
from exportgate.plan.readings import OpenLayout, RunConvertedTokenizer, RunSourceTokenizer
from exportgate.plan.setup import ArtifactSetup
from exportgate.plan.sides import ARTIFACT, ArtifactSide
from exportgate.samples import texts
from exportgate.tasks import TASKS


def may_have_extra_graphs(cell: Cell) -> bool:
    """Return False if the matrix alone shows that the cell's folder has none."""
    if isinstance(cell.target, Foreign):
        return cell.target.path.is_dir() and converted_tokenizers_in([cell.target.path]) is not None
    if isinstance(cell.target, Endpoint) or not cell.target.suits_clients:
        return False
    tasks = [TASKS[cell.model.task]] if cell.model.task else TASKS.values()
    return any(is_equipped_with_graphs(cell.target.runtime.suffix, task.pipeline) for task in tasks)


def extra_graphs_answer_alike(setup: ArtifactSetup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """Each extra layout answers as the checked graphs do, and converted tokenizers as the source's tokenizer does."""
    extra = setup.artifact.extra
    evidence = Evidence()
    for layout in range(len(extra.layouts)):
        evidence.merge(_judge_layout(setup, answers, layout, probes))
        if evidence.problems:
            return evidence
    if extra.tokenizers:
        evidence.merge(_judge_tokenizers(setup, answers, extra.tokenizers))
    evidence.not_checked += [f"{_name(setup, file)} (it fits no known layout)" for file in extra.unknown]
    if evidence.compared or evidence.problems:
        return evidence
    if evidence.not_checked:
        raise NotChecked(", ".join(evidence.not_checked))
    raise NotApplicable("its folder has no other graphs")


def _judge_layout(setup: ArtifactSetup, answers: Answers, layout: int, probes: Sequence[Probe]) -> Evidence:
    """Return the evidence of one layout, which is a set of graphs that can take the place of the checked ones."""
    checked = setup.artifact.files.values()
    files = [file for file in setup.artifact.extra.layouts[layout].values() if file not in checked]
    names = ", ".join(_name(setup, file) for file in files)
    try:
        limits = answers.get(OpenLayout(layout))
    except GateError as error:
        return Evidence(problems=[f"{names} cannot be run. {error}"])

    side = ArtifactSide(layout=layout)
    fitted = [probe.fit(limits) for probe in (setup.probes.smallest, *map(_for_the_decoder, probes))]
    # The checked graphs answer first, so that an error of theirs is raised here and not blamed on the layout.
    answers.get_all(Feed(ARTIFACT, probe) for probe in fitted)
    answers.need(Feed(side, probe) for probe in fitted)
    evidence = Evidence()
    for probe in fitted:
        try:
            found = comparison(answers, Feed(side, probe), Feed(ARTIFACT, probe))
        except (CannotLoad, Refused) as error:
            return Evidence(problems=[f"{names} cannot be run on {probe.name}: {error}"])
        evidence.merge(_judge_difference(setup, answers, names, probe, found))
        if evidence.problems:
            break
    return evidence


def _judge_difference(setup: ArtifactSetup, answers: Answers, names: str, probe: Probe, found: Comparison) -> Evidence:
    """Return the evidence of one probe. The weights are the same, so only rounded activations excuse a difference."""
    measures = fp32_measures(found)
    if not all_hold(measures):
        measures = Tolerances(setup.closest[0], answers).against_itself(probe, found)
    evidence = Evidence()
    evidence.add(len(found.errors), found.metrics(), measures)
    if over := [measure for measure in measures if not measure.holds]:
        evidence.problems.append(
            f"With {names}, the values of {found.output} differ from the checked graphs': {over[0]}\n"
            f"  on:        {probe.name} ({probe.describe()})"
        )
    else:
        evidence.doubts += doubts_about(probe, measures)
    return evidence


def _judge_tokenizers(setup: ArtifactSetup, answers: Answers, folder: Path) -> Evidence:
    """Return the evidence of OpenVINO's tokenizer and detokenizer graphs against the source's tokenizer."""
    tokenizer, detokenizer = (_name(setup, folder / f"{name}.xml") for name in openvino_genai.TOKENIZERS)
    samples = (*texts.SENTENCES[:4], *texts.MULTILINGUAL)
    theirs = answers.get(RunSourceTokenizer(samples))
    try:
        ours = answers.get(RunConvertedTokenizer(samples, tuple(map(tuple, theirs.rows))))
    except GateError as error:
        return Evidence(problems=[f"{tokenizer} and {detokenizer} cannot be run: {error}"])
    if ours is None:
        return Evidence(not_checked=[f"{tokenizer} and {detokenizer} (openvino-genai is not set up)"])

    problems = []
    for text, row, wanted_row in zip(samples, ours.rows, theirs.rows, strict=True):
        if row != wanted_row:
            problems.append(f"{tokenizer} makes {row} of {text!r}, and the source's tokenizer {wanted_row}.")
    for text, wanted in zip(ours.decoded, theirs.decoded, strict=True):
        if text.strip() != wanted.strip():
            problems.append(f"{detokenizer} gives {text!r}, and the source's tokenizer {wanted!r}.")
    return Evidence(len(theirs.rows) + len(theirs.decoded), problems[:1])


def _name(setup: ArtifactSetup, file: Path) -> str:
    return file.relative_to(setup.artifact.path).as_posix()


def _for_the_decoder(probe: Probe) -> Probe:
    """Return the probe with synthetic encoder states. An encoder is costly, and every layout has the same one."""
    if not probe.items or not probe.plan:
        return probe
    items = probe.items
    if probe.plan.reorder:
        # Beams share one source, and OpenVINO GenAI's Whisper decoder reorders only its self-attention cache.
        items = items[:1] * len(items)
    return replace(probe, items=items, synthetic=True, served=False)
