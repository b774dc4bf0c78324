"""The ports of an export of a user's own module, against the module's inputs and outputs."""

from collections.abc import Iterator

import numpy as np

from exportgate.models.module.wiring import ModuleWiring, has_shape
from exportgate.pipelines.module_facts import BATCH, ModuleFacts
from exportgate.pipelines.pipeline import ExportTraits


def module_flaws(wiring: ModuleWiring, facts: ModuleFacts, traits: ExportTraits) -> Iterator[str]:
    """Yield each way in which the graph cannot stand in for the module, as a clause."""
    yield from _missing_ports(wiring, facts)
    yield from _unlike_ports(wiring, facts)
    if not traits.static_shape:
        yield from _baked_sizes(wiring, facts, traits)


def _missing_ports(wiring: ModuleWiring, facts: ModuleFacts) -> Iterator[str]:
    for name, tensor in facts.inputs.items():
        if name not in wiring.ports.inputs and name not in facts.unused_inputs:
            yield (
                f"it has no input for the module's {name} ({tensor}), on which the outputs depend. Export it with "
                "that input, or leave it out of your samples"
            )
    for name, tensor in facts.outputs.items():
        if name not in wiring.ports.outputs:
            yield f"it has no output for the module's {name} ({tensor}). Export that too, or do not return it"


def _unlike_ports(wiring: ModuleWiring, facts: ModuleFacts) -> Iterator[str]:
    ports = {**wiring.ports.inputs, **wiring.ports.outputs}
    for name, tensor in (facts.inputs | facts.outputs).items():
        if name not in ports:
            continue
        own_name, port = ports[name]
        # A trace states an output's sizes as they were for its example, so those are judged when it runs.
        has_other_shape = name in facts.inputs and not has_shape(port, tensor)
        loses_fractions = tensor.is_float and np.dtype(port.dtype).kind in "biu"
        if has_other_shape or loses_fractions:
            yield f"its {own_name} is {port}, and the module's {name} is {tensor}"


def _baked_sizes(wiring: ModuleWiring, facts: ModuleFacts, traits: ExportTraits) -> Iterator[str]:
    fixed = dict(wiring.limits.fixed_axes)
    for axis in facts.free_axes:
        if axis.name in fixed:
            yield (
                f"its trace has baked in a size of {fixed[axis.name]} on {axis.in_words}, which `dynamic` frees. "
                "Export it with that axis dynamic, or take it out of `dynamic`"
            )
    # An export that was made elsewhere promises nothing, so one batch size is only a limit of it.
    is_our_target = traits.cache is not None
    if is_our_target and BATCH in fixed:
        yield f"its trace has baked in a batch size of {fixed[BATCH]}, and the target promises any"
