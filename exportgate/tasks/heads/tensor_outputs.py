"""The outputs of a user's own module. Nothing is known of their meaning, so they are scored as numbers."""

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import changed_values, scale
from exportgate.metrics.fingerprint import OutputFingerprint
from exportgate.metrics.measure import Metric
from exportgate.metrics.output_summary import OutputSummary, dump_summaries
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.module_facts import ModuleFacts
from exportgate.pipelines.pipeline import Pipeline, encoder_only
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import MOST_EXAMPLES, Compared, Head, Score

# A row's root mean square error as a share of the output's spread over the samples, in the worst float output.
OUTPUT_ERROR = Metric("output_error", 0, "max_output_error", (1e-3, 0.02, 0.05, 0.1, 0.25), noise=2e-4)
# The share of the values that are the source's, in the worst output of integers or booleans.
AGREEMENT = Metric("agreement", 1, "min_agreement", (0.99, 0.97, 0.93, 0.9, 0.7), noise=0.01, counted=True)
# How many values of an output a message shows.
_MOST_SHOWN = 4


class TensorOutputs(Head):
    """Any number of outputs, of any type. An answer has them by name, with the floats in standard units."""

    metrics = (OUTPUT_ERROR, AGREEMENT)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        # Only the module itself says what its ports are.
        return encoder_only(inputs, output="", per_position=False)

    def in_words(self, facts: Facts, answer: Answer) -> str:
        parts = []
        for name, values in _in_own_units(_module(facts), answer).items():
            shown = " ".join(
                f"{value:.4g}" if values.dtype.kind == "f" else str(value) for value in values[:_MOST_SHOWN]
            )
            parts.append(f"{name} {shown}{' ...' if len(values) > _MOST_SHOWN else ''}")
        return "; ".join(parts)

    def score(self, compared: Compared) -> Score:
        module = _module(compared.facts)
        pairs = list(zip(compared.artifact, compared.reference, strict=True))
        errors = np.array([_output_error(module, actual, expected) for actual, expected in pairs])
        changed = np.array([_changed_share(actual, expected) for actual, expected in pairs])
        by_row = {}
        if module.scales:
            by_row[OUTPUT_ERROR] = errors
        if len(module.scales) < len(module.outputs):
            by_row[AGREEMENT] = 1 - changed

        examples = []
        for index in np.argsort(-(errors + changed), kind="stable")[:MOST_EXAMPLES]:
            of_artifact, of_reference = (self.in_words(compared.facts, answer) for answer in pairs[index])
            if of_artifact != of_reference:
                examples.append((compared.items[index], {"artifact": of_artifact, "reference": of_reference}))
        return Score(examples=examples).with_means(by_row)

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        module = _module(facts)
        summaries = {}
        for name, values in _in_own_units(module, answer).items():
            if name in module.scales:
                summaries[name] = OutputSummary.of_floats(values, module.scales[name].spread)
            else:
                summaries[name] = OutputSummary.of_integers(values)
        return OutputFingerprint(label, self.in_words(facts, answer), outputs=dump_summaries(summaries))


def _module(facts: Facts) -> ModuleFacts:
    assert facts.module
    return facts.module


def _first_row(answer: Answer, output: str) -> Array:
    return np.asarray(answer.extras[output][0] if output in answer.extras else answer.sketch[0])


def _in_own_units(module: ModuleFacts, answer: Answer) -> dict[str, Array]:
    """Return each output of the answer to one row as the module gave it, but flat."""
    outputs = {name: _first_row(answer, name) for name in module.outputs}
    for name, output_scale in module.scales.items():
        outputs[name] = output_scale.restored(outputs[name])
    return outputs


def _output_error(module: ModuleFacts, actual: Answer, expected: Answer) -> float:
    errors = [float(scale(_first_row(actual, name) - _first_row(expected, name))) for name in module.scales]
    return max(errors, default=0.0) if np.isfinite(errors).all() else np.inf


def _changed_share(actual: Answer, expected: Answer) -> float:
    return max((float(changed.mean()) for changed in changed_values(actual, expected).values()), default=0.0)
