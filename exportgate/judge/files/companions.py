"""The files beside an artifact's graphs against the source's, by what they do."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from exportgate.audit.settings.behaviour import Behaviour, compare
from exportgate.audit.settings.tokenization import self_disagreement
from exportgate.core.errors import GateError, NotApplicable
from exportgate.core.findings import Findings
from exportgate.judge.evidence import Evidence
from exportgate.plan.answers import Answers
from exportgate.plan.readings import CompareEngineFiles, CompareHeldSettings, CompareLoaderFiles, Reading, ReadSettings
from exportgate.plan.setup import ArtifactSetup

# Nothing can be fed without these, so a folder that has other companions must have them. The source's files for each.
_PREPROCESSING = {
    "tokenizer": "its tokenizer's files",
    "processor": "its preprocessor_config.json or processor_config.json",
}


def _behave_as_the_sources(setup: ArtifactSetup, answers: Answers, aspects: tuple[str, ...]) -> Evidence:
    """Each of these aspects, such as the tokenizer, behaves in the artifact's folder as in the source's."""
    of_source = answers.get(ReadSettings(setup.source.checkpoint.folder, aspects))
    expected = {aspect: behaviour for aspect, behaviour in of_source.items() if behaviour is not None}
    evidence = compare_folder(answers, expected, setup.artifact.folder, setup.artifact.own, aspects)
    for folder in setup.artifact.settings_folders[1:]:
        evidence.merge(_compare_further_folder(answers, expected, folder))
    if (tokenizer := expected.get("tokenizer")) and (note := self_disagreement(tokenizer)):
        evidence.details["note"] = note
    return evidence


def _compare_further_folder(answers: Answers, expected: Mapping[str, Behaviour], folder: Path) -> Evidence:
    """Return how the settings beside the graphs differ, where the main ones are a level up. Any may be absent."""
    try:
        found = answers.get(ReadSettings(folder, tuple(expected)))
    except GateError as error:
        return Evidence(1, [f"The settings in {folder.name}/ cannot be used: {error}"])
    compared = 0
    problems = []
    for aspect, behaviour in found.items():
        if behaviour is not None:
            differences = compare(behaviour, expected[aspect])
            compared += differences.compared
            problems += [f"{aspect.capitalize()} in {folder.name}/: {problem}" for problem in differences.problems]
    return Evidence.of_problems(compared, problems)


def preparation_agrees(setup: ArtifactSetup, answers: Answers, aspects: tuple[str, ...]) -> Evidence:
    """These aspects behave as the source's, and so do config.json and the copies of settings that only engines read."""
    of_files = _of_each_file(setup, answers, CompareLoaderFiles)
    inside_gguf = held_settings(setup, answers, "tokenizer")
    return _with_behaviours(setup, answers, aspects, of_files, inside_gguf)


def generation_agrees(setup: ArtifactSetup, answers: Answers, aspects: tuple[str, ...]) -> Evidence:
    """The generation settings are the source's: transformers' own, and those that an engine reads in their place."""
    of_files = _of_each_file(setup, answers, CompareEngineFiles)
    inside_gguf = held_settings(setup, answers, "generation")
    return _with_behaviours(setup, answers, aspects, of_files, inside_gguf)


def held_settings(
    setup: ArtifactSetup, answers: Answers, part: Literal["model", "tokenizer", "generation"]
) -> Evidence:
    """Return the evidence of one part of the settings inside the artifact's file. Only GGUF has any there."""
    if not setup.artifact.runtime.is_gguf:
        return Evidence()
    findings = answers.get(CompareHeldSettings(part))
    evidence = Evidence.of_problems(findings.compared, findings.problems)
    evidence.not_checked += findings.not_checked
    if findings.doubt:
        evidence.doubts.append(findings.doubt)
    # The notes on the model's keys are for the diagnosis.
    if findings.notes and part != "model":
        evidence.details["note"] = "; ".join(findings.notes)
    return evidence


def _with_behaviours(
    setup: ArtifactSetup, answers: Answers, aspects: tuple[str, ...], of_files: Evidence, inside_gguf: Evidence
) -> Evidence:
    """Return the evidence of how the folder behaves, with that of its other files and of the artifact's own file."""
    try:
        evidence = _behave_as_the_sources(setup, answers, aspects)
    except NotApplicable:
        # A right config.json alone does not make a folder with no tokenizer pass.
        if not of_files.problems and not inside_gguf.compared:
            raise
        evidence = Evidence()
    evidence.merge(of_files)
    evidence.merge(inside_gguf)
    return evidence


def _of_each_file(
    setup: ArtifactSetup, answers: Answers, request: Callable[[Path], Reading[Mapping[str, Findings]]]
) -> Evidence:
    """Return the evidence of some files in each folder from which an engine may load the artifact."""
    compared = 0
    problems = []
    for folder in setup.artifact.settings_folders:
        try:
            by_file = answers.get(request(folder))
        except GateError as error:
            return Evidence(1, [f"The artifact's settings cannot be used: {error}"])
        place = "" if folder == setup.artifact.folder else f"{folder.name}/"
        for file, findings in by_file.items():
            compared += findings.compared
            problems += [f"{place}{file}: {problem}" for problem in findings.problems]
    return Evidence.of_problems(compared, problems)


def compare_folder(
    answers: Answers, expected: Mapping[str, Behaviour], folder: Path | None, is_own: bool, aspects: tuple[str, ...]
) -> Evidence:
    """Return how a folder differs from the source's `expected` behaviours. One that `is_own` must have them all."""
    stated = [aspect for aspect, behaviour in expected.items() if behaviour]
    if not stated:
        raise NotApplicable(f"the source has no {' and no '.join(aspects[:2])}")
    try:
        found = answers.get(ReadSettings(folder, tuple(expected))) if folder else {}
    except GateError as error:
        return Evidence(1, [f"The artifact's {' or '.join(stated)} cannot be used: {error}"])
    if not is_own and not any(found.values()):
        raise NotApplicable(f"it comes with no {' and no '.join(stated)}")

    compared = 0
    problems = []
    not_checked = []
    for aspect, wanted in expected.items():
        behaviour = found.get(aspect)
        if behaviour is not None:
            differences = compare(behaviour, wanted)
            compared += differences.compared
            problems += [f"{aspect.capitalize()}: {problem}" for problem in differences.problems]
        elif wanted and aspect in _PREPROCESSING:
            problems.append(f"The artifact's folder lacks the source's {aspect}. Copy {_PREPROCESSING[aspect]} there.")
        elif wanted and is_own:
            problems.append(f"The artifact's folder lacks the source's {aspect}.")
        elif wanted:
            # Others often leave these to the code that serves the graph, as transformers.js's exports do.
            not_checked.append(f"its {aspect}, which its folder does not hold")
    evidence = Evidence.of_problems(compared, problems)
    evidence.not_checked += not_checked
    return evidence
