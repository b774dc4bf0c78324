"""Cheap explanations of a failure. Each is the same probe with one change, under which a mistaken export is right."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from exportgate.models.graph.wiring import Wiring
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.probe import Probe, Tampering
from exportgate.pipelines.transforms import TRANSFORMS

_NUMBERS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def candidates(probe: Probe, wiring: Wiring, facts: Facts) -> Iterator[tuple[str, Probe]]:
    first = wiring.encoder.ports if wiring.encoder else wiring.decoder and wiring.decoder.prompt[0]
    inputs = [name for name in _NUMBERS if first and name in first.inputs]
    for one, other in itertools.combinations(inputs, 2):
        cause = f"the inputs {one} and {other} carry each other's names"
        yield cause, replace(probe, tampering=Tampering(crossed=(one, other)))
    outputs = (wiring.encoder.output, *wiring.encoder.beside) if wiring.encoder else ()
    for one, other in itertools.combinations(outputs, 2):
        cause = f"the outputs {one} and {other} carry each other's names"
        yield cause, replace(probe, tampering=Tampering(swapped=(one, other)))
    if "attention_mask" in inputs:
        yield "it reads attention_mask inverted, with 1 for padding", replace(probe, tampering=Tampering(inverted=True))
    for shift in (1, -1, 2, -2) if "position_ids" in inputs else ():
        yield f"it shifts position_ids by {shift:+}", replace(probe, tampering=Tampering(shift=-shift))
    output = probe.output or ("logits" if probe.plan else wiring.encoder.stage.output if wiring.encoder else "")
    for name in (name for name in TRANSFORMS if (output, name) not in probe.transforms):
        function = "L2 normalisation" if name == "l2" else f"a {name}"
        cause = f"{output} is the reference's after {function}. If that is meant, "
        cause += f'add transforms = {{ {output} = "{name}" }} to its entry under [models.NAME.artifacts.NAME]'
        yield cause, replace(probe, transforms=(*probe.transforms, (output, name)))
    for name in facts.encoder.other_outputs if facts.encoder else ():
        if name.startswith(f"{output}: "):
            yield f"{output} is the reference's {name.partition(': ')[2]}", replace(probe, output=name)
