"""Holds the graphs that a folder has for serving libraries to the graphs that the other checks run."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from exportgate.checks.matching import doubts
from exportgate.core.errors import GateError, NotApplicable, NotChecked, Refused, WorkerLost
from exportgate.judge.evidence import Evidence
from exportgate.judge.policy import all_hold, fp32_measures
from exportgate.matrix.schema import Cell, Foreign
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare
from exportgate.models.clients import openvino_genai
from exportgate.pipelines.probe import Probe
from exportgate.run.artifact import in_layout
from exportgate.run.clients import launcher_for
from exportgate.run.extra_graphs import Layout, is_equipped_with_graphs
from exportgate.run.run import CellRun
from exportgate.run.runner import CannotLoad
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS

_TEXTS = (*texts.SENTENCES[:4], *texts.MULTILINGUAL)


def may_have_extra_graphs(cell: Cell) -> bool:
    """Return False if the matrix alone shows that the cell's folder has none."""
    if isinstance(cell.target, Foreign):
        return False
    tasks = [TASKS[cell.model.task]] if cell.model.task else TASKS.values()
    return any(is_equipped_with_graphs(cell.target.runtime.suffix, task.pipeline) for task in tasks)


class ExtraGraphJudge:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence, self._artifact = run, evidence, run.artifact

    def assert_match_checked_graphs(self, probes: Sequence[Probe]) -> None:
        extra = self._artifact.extra
        for layout in extra.layouts:
            self._assert_same_answers(layout, probes)
        if extra.tokenizers:
            self._assert_same_tokens(extra.tokenizers)
        self._evidence.not_checked += [f"{self._name(file)} (it fits no known layout)" for file in extra.unknown]
        if self._evidence.compared:
            return
        if self._evidence.not_checked:
            raise NotChecked(", ".join(self._evidence.not_checked))
        raise NotApplicable("its folder has no other graphs")

    def _assert_same_answers(self, layout: Layout, probes: Sequence[Probe]) -> None:
        """The two sets of graphs are never in memory together."""
        run = self._run
        names = ", ".join(self._name(file) for file in layout.values() if file not in self._artifact.files.values())
        try:
            other = in_layout(self._artifact, layout, run.model.source, run.launcher)
        except WorkerLost:
            raise
        except GateError as error:
            raise AssertionError(f"{names} cannot be run. {error}") from None
        chosen = [run.probes.smallest, *map(_for_the_decoder, probes)]
        fitted = [probe.fit(other.limits) for probe in chosen]
        expected = [run.runner.replay(probe) for probe in fitted]
        run.unload()
        answers = []
        with closing(run.runner.of(other)) as runner:
            for probe in fitted:
                try:
                    answers.append(runner.replay(probe))
                except (CannotLoad, Refused) as error:
                    raise AssertionError(f"{names} cannot be run on {probe.name}: {error}") from None
        for probe, actual, wanted in zip(fitted, answers, expected, strict=True):
            self._assert_same_answer(names, probe, actual, wanted)

    def _assert_same_answer(self, names: str, probe: Probe, actual: Answer, expected: Answer) -> None:
        """Both have the same weights, so only the rounding of activations may set them apart."""
        found = compare(actual, expected)
        measures = fp32_measures(found)
        if not all_hold(measures):
            measures = self._run.closest[0].policy.inconsistent(probe, found)
        self._evidence.add(len(found.errors), found.metrics(), measures)
        if over := [measure for measure in measures if not measure.holds]:
            raise AssertionError(
                f"With {names}, the values of {found.output} differ from the checked graphs': {over[0]}\n"
                f"  on:        {probe.name} ({probe.describe()})"
            )
        self._evidence.doubts += doubts(probe, measures)

    def _assert_same_tokens(self, folder: Path) -> None:
        """Only the interpreter that converted the two graphs has their operators."""
        run = self._run
        tokenizer, detokenizer = (self._name(folder / f"{name}.xml") for name in openvino_genai.TOKENIZERS)
        try:
            launcher = launcher_for(openvino_genai.CLIENT, run.launcher)
        except GateError:
            self._evidence.not_checked.append(f"{tokenizer} and {detokenizer} (openvino-genai is not set up)")
            return
        rows, decoded = run.launcher.run("reading the tokenizer", _by_the_source, run.model.source.checkpoint)
        try:
            own_rows, own_decoded = launcher.run(
                "running the converted tokenizer", openvino_genai.run_tokenizers, folder, _TEXTS, rows
            )
        except WorkerLost:
            raise
        except GateError as error:
            raise AssertionError(f"{tokenizer} and {detokenizer} cannot be run: {error}") from None
        self._evidence.compared += len(rows) + len(decoded)
        for text, ours, theirs in zip(_TEXTS, own_rows, rows, strict=True):
            if ours != theirs:
                raise AssertionError(f"{tokenizer} makes {ours} of {text!r}, and the source's tokenizer {theirs}.")
        for text, wanted in zip(own_decoded, decoded, strict=True):
            if text.strip() != wanted.strip():
                raise AssertionError(f"{detokenizer} gives {text!r}, and the source's tokenizer {wanted!r}.")

    def _name(self, file: Path) -> str:
        return file.relative_to(self._artifact.path).as_posix()


def _for_the_decoder(probe: Probe) -> Probe:
    """Return the probe with synthetic encoder states. An encoder is costly, and every layout has the same one."""
    if not probe.items or not probe.plan:
        return probe
    items = probe.items
    if probe.plan.reorder:
        # Beams share one source, and OpenVINO GenAI's Whisper decoder reorders only its self-attention cache.
        items = items[:1] * len(items)
    return replace(probe, items=items, synthetic=True, served=False)


def _by_the_source(checkpoint: Checkpoint) -> tuple[list[list[int]], list[str]]:
    """Return the ids of each sample text, and those ids decoded."""
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    rows = [tokenizer(text)["input_ids"] for text in _TEXTS]
    return rows, [tokenizer.decode(row, skip_special_tokens=True) for row in rows]
