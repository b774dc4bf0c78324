"""The files beside an artifact's graphs against the source's, by what they do."""

from collections.abc import Mapping
from pathlib import Path

from exportgate.audit.settings.behaviour import Behaviour, compare
from exportgate.audit.settings.tokenization import self_disagreement
from exportgate.core.errors import GateError, NotApplicable
from exportgate.judge.evidence import Evidence
from exportgate.plan.answers import Answers
from exportgate.plan.readings import ReadSettings
from exportgate.plan.setup import CellSetup

# Nothing can be fed without these, so a folder that has other companions must have them. The source's files for each.
_PREPROCESSING = {
    "tokenizer": "its tokenizer's files",
    "processor": "its preprocessor_config.json or processor_config.json",
}


def behave_as_the_sources(setup: CellSetup, answers: Answers, aspects: tuple[str, ...]) -> Evidence:
    """Each of these aspects, such as the tokenizer, behaves in the artifact's folder as in the source's."""
    of_source = answers.get(ReadSettings(setup.source.checkpoint.folder, aspects))
    expected = {aspect: behaviour for aspect, behaviour in of_source.items() if behaviour is not None}
    evidence = compare_folder(answers, expected, setup.artifact.folder, setup.artifact.own, aspects)
    if (tokenizer := expected.get("tokenizer")) and (note := self_disagreement(tokenizer)):
        evidence.details["note"] = note
    return evidence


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
