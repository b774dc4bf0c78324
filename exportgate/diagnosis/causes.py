"""Cheap explanations of a failure. Each is the same probe with one change, under which a mistaken export is right."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from exportgate.models.graph.wiring import Wiring
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.module_facts import ModuleFacts
from exportgate.pipelines.probe import Probe, Tampering
from exportgate.pipelines.token_plan import left_padding
from exportgate.pipelines.transforms import TRANSFORMS

# A cause in words, and the probe that passes if that is the cause.
Candidate = tuple[str, Probe]
_INTEGER_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_POSITION_SHIFTS = (1, -1, 2, -2)


@dataclass(frozen=True)
class MissingInput:
    """An input that a graph lacks. That is the cause if the first of these probes fails, and the second passes."""

    cause: str
    shows_it: Probe
    allows_for_it: Probe


def missing_inputs(probe: Probe, wiring: Wiring, facts: Facts) -> Iterator[MissingInput]:
    """Yield a trial for each input that the source takes and the graph does not, and that the probe may need."""
    if wiring.decoder and facts.decoder and not facts.encoder and "position_ids" not in facts.decoder.ignored:
        inputs = wiring.decoder.prompt[0].inputs
        if "attention_mask" in inputs and "position_ids" not in inputs:
            yield from _without_position_ids(probe)

    if wiring.encoder and facts.encoder and probe.fixed_axes:
        masks = [name for name in facts.encoder.shapes if name.endswith("_mask")]
        for mask in masks:
            if mask not in wiring.encoder.ports.inputs:
                cause = (
                    f"it has one size and no {mask}, so it reads the padding as part of the input. Add {mask} to its "
                    f"inputs, or, if you always resize to that size, {declare('padding', 'none')}"
                )
                yield MissingInput(cause, probe, probe.fit(replace(wiring.limits, padding="none")))


def _without_position_ids(probe: Probe) -> Iterator[MissingInput]:
    """Yield each padded row alone, and the same with its pads counted as positions, as such a graph counts them."""
    if probe.plan is None:
        return
    cause = (
        "it takes attention_mask and no position_ids, so padding shifts the positions of the tokens after it. Add "
        f"position_ids to its inputs, or, if you pad only on the right, {declare('padding', 'right')}"
    )
    for index, row in enumerate(probe.plan.rows):
        if left_padding(row):
            alone = probe.rows([index])
            yield MissingInput(cause, alone, alone.with_plan(gaps=(left_padding(row),) * len(row)))


def declare(key: str, value: str) -> str:
    """Return the words that tell how to declare a limit, on the command line and in the matrix."""
    in_toml = value if value in ("true", "false") else f'"{value}"'
    return f"declare --limit={key}={value}, or limits = {{ {key} = {in_toml} }}"


def candidates(probe: Probe, wiring: Wiring, facts: Facts) -> Iterator[Candidate]:
    """Yield the common mistakes that could make this probe fail."""
    if facts.module:
        yield from _mistakes_in_a_module(probe, facts.module)
        return
    for cause, tampering in _mistakes_in_ports(wiring):
        yield cause, replace(probe, tampering=tampering)
    output = _compared_output(probe, wiring)
    yield from _baked_in_functions(probe, output)
    # After a colon, the name of another of the reference's outputs says how it gets this one wrong.
    for name in facts.encoder.other_outputs if facts.encoder else ():
        if name.startswith(f"{output}: "):
            yield f"{output} is the reference's {name.partition(': ')[2]}", replace(probe, output=name)


def _mistakes_in_a_module(probe: Probe, facts: ModuleFacts) -> Iterator[Candidate]:
    """Yield each pair of a module's ports that its export may have crossed, and each function it may have added."""
    for one, other in itertools.combinations(facts.inputs, 2):
        if facts.inputs[one].dtype == facts.inputs[other].dtype:
            crossed = replace(probe, tampering=Tampering(crossed=(one, other)))
            yield f"the inputs {one} and {other} are in each other's place", crossed
    for one, other in itertools.combinations(facts.outputs, 2):
        swapped = replace(probe, tampering=Tampering(swapped=(one, other)))
        yield f"the outputs {one} and {other} are in each other's place", swapped
    for output in facts.scales:
        yield from _baked_in_functions(probe, output)


def _mistakes_in_ports(wiring: Wiring) -> Iterator[tuple[str, Tampering]]:
    """Yield each way to misuse the graph's ports, in words, with the change to the feeding that would undo it."""
    first_graph = wiring.encoder.ports if wiring.encoder else wiring.decoder and wiring.decoder.prompt[0]
    inputs = [name for name in _INTEGER_INPUTS if first_graph and name in first_graph.inputs]
    for one, other in itertools.combinations(inputs, 2):
        yield f"the inputs {one} and {other} carry each other's names", Tampering(crossed=(one, other))
    if wiring.encoder:
        for one, other in itertools.combinations((wiring.encoder.output, *wiring.encoder.beside), 2):
            yield f"the outputs {one} and {other} carry each other's names", Tampering(swapped=(one, other))
    if "attention_mask" in inputs:
        yield "it reads attention_mask inverted, with 1 for padding", Tampering(inverted=True)
    if "position_ids" in inputs:
        for shift in _POSITION_SHIFTS:
            yield f"it shifts position_ids by {shift:+}", Tampering(shift=-shift)


def _baked_in_functions(probe: Probe, output: str) -> Iterator[Candidate]:
    """Yield a candidate for each function, such as a softmax, that the export may apply to this output."""
    for name in TRANSFORMS:
        if (output, name) not in probe.transforms:
            function = "L2 normalisation" if name == "l2" else f"a {name}"
            cure = f'add transforms = {{ {output} = "{name}" }} to its entry under [models.NAME.artifacts.NAME]'
            cause = f"{output} is the reference's after {function}. If that is meant, {cure}"
            yield cause, replace(probe, transforms=(*probe.transforms, (output, name)))


def _compared_output(probe: Probe, wiring: Wiring) -> str:
    """Return the name of the output that a probe is judged on."""
    if probe.output:
        return probe.output
    if probe.plan or wiring.encoder is None:
        return "logits"
    return wiring.encoder.stage.output
