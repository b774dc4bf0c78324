"""Finds today's inputs in a baseline, so that a model is compared with its old self on those that both have."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.judge.labels import predictions_of
from exportgate.judge.upgrade import snapshot
from exportgate.plan.answers import Answers
from exportgate.plan.setup import ArtifactSetup
from exportgate.plan.sides import REFERENCE
from exportgate.tasks.graders.base import Grader, Predictions

# This many inputs in common are enough, however many have been added.
_PLENTY = 100
SAVE_AGAIN = "Save the baseline again from the model as it was, with today's inputs, and then change the model."


def are_enough(in_common: int, then: int, now: int) -> bool:
    """Return whether the inputs in common stand both for those that the baseline had, and for today's."""
    return _most_remain(in_common, then) and _stand_for_today(in_common, now)


def _most_remain(in_common: int, then: int) -> bool:
    """Return whether half of the baseline's inputs remain. Those that were removed may be the ones that broke."""
    return 2 * in_common >= then


def _stand_for_today(in_common: int, now: int) -> bool:
    return in_common > 0 and (in_common >= _PLENTY or 2 * in_common >= now)


def stored_answers(setup: ArtifactSetup) -> dict[int, Mapping[str, str]]:
    """Return the baseline's answer to each watched probe that it has one for, by the probe's index."""
    stored: Sequence[Mapping[str, str]] = setup.baseline["answers"]
    probes = setup.probes.watched
    if snapshot.has_same_inputs(setup) and len(stored) == len(probes) and not setup.source.facts.encoder:
        # A prompt is known by how its tokens are spelt. One that a new tokenizer spells otherwise matters most.
        return dict(enumerate(stored))

    copies_by_id: dict[str, list[Mapping[str, str]]] = {}
    for answer in stored:
        copies_by_id.setdefault(answer["id"], []).append(answer)
    found = {}
    seen = Counter[str]()
    for index, probe in enumerate(probes):
        known_id = next((each for each in snapshot.input_ids(probe) if each in copies_by_id), None)
        if known_id:
            # One text may be there twice, as a query and as a passage. Its copies are matched in order.
            copies = copies_by_id[known_id]
            found[index] = copies[min(seen[known_id], len(copies) - 1)]
            seen[known_id] += 1
    return found


@dataclass(frozen=True)
class CommonPredictions:
    """The baseline's predictions and the source's, for the user's inputs that both have."""

    grader: Grader
    before: Predictions
    now: Predictions
    # How many inputs the baseline has a prediction for.
    stored_count: int

    @property
    def labelled(self) -> list[int]:
        """The units in common that can be graded."""
        return self.grader.labelled(list(self.now))

    @property
    def all_labelled(self) -> list[int]:
        """Today's units that can be graded."""
        return self.grader.labelled(range(len(self.grader.items)))

    @property
    def have_enough_labels(self) -> bool:
        """Whether the labelled units in common stand for today's, and their inputs for the baseline's."""
        most_remain = _most_remain(len(self.now), self.stored_count)
        return most_remain and _stand_for_today(len(self.labelled), len(self.all_labelled))


def common_predictions(setup: ArtifactSetup, answers: Answers) -> CommonPredictions | None:
    """Return both models' predictions, or None if there are no inputs of the user's that a grader reads."""
    grader = setup.source.grader()
    if grader is None:
        return None

    def compute() -> CommonPredictions:
        before = {}
        for index, answer in stored_answers(setup).items():
            prediction = snapshot.prediction_in(setup, grader, answer)
            if index < len(grader.items) and prediction and grader.is_comparable(index, prediction):
                before[index] = prediction
        now = predictions_of(grader, answers, REFERENCE, setup.probes.watched_graded, before)
        stored_count = sum("prediction" in answer for answer in setup.baseline["answers"])
        return CommonPredictions(grader, {index: before[index] for index in now}, now, stored_count)

    return answers.derived("common predictions", compute)
