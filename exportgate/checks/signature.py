"""An artifact's ports against what the source's config implies and its target promises."""

from collections.abc import Iterator, Sequence

from exportgate.core.findings import Findings
from exportgate.graphs.ports import PAST, is_replaced
from exportgate.graphs.signature import Port
from exportgate.models.graph.wiring import DecoderWiring, EncoderWiring, Fixed
from exportgate.pipelines.facts import DecoderFacts, EncoderFacts, Facts
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.run.artifact import Artifact

_COLUMNS = "columns, and the source's has"


class AnotherModel(AssertionError):
    """Its outputs cannot be laid beside the source's, so no other check has anything to add."""


def signature_findings(artifact: Artifact, facts: Facts) -> Findings:
    wiring, traits, graphs, broken = artifact.wiring, artifact.traits, artifact.graphs.values(), list[str]()
    if wiring.encoder and facts.encoder:
        broken += _encoder(wiring.encoder, facts.encoder, traits)
    if wiring.decoder and facts.decoder:
        # After an encoder, a decoder is never padded on the left, and so needs no mask.
        needed = () if wiring.encoder or "hidden" in traits.outputs else ("attention_mask",)
        broken += _decoder(wiring.decoder, facts.decoder, traits, needed)
    problems, opset = (
        [f"The signature is not as promised: {each}." for each in broken],
        artifact.loading.options.get("opset"),
    )
    if other := [problem for problem in problems if _COLUMNS in problem]:
        raise AnotherModel(f"{other[0]} It is most likely an export of another model, so its other checks are not run.")
    for graph in (graph for graph in graphs if graph.opset and opset not in (None, graph.opset)):
        problems.append(f"{graph.files[0].name} has opset {graph.opset}, and the target asks for {opset}.")
    return Findings(sum(len(graph.inputs) + len(graph.outputs) for graph in graphs), problems)


def _encoder(wiring: EncoderWiring, facts: EncoderFacts, traits: ExportTraits) -> Iterator[str]:
    inputs, stage = {name: port for name, (_, port) in wiring.ports.inputs.items()}, wiring.stage
    for name in (name for name in (wiring.output, *wiring.beside) if name in facts.axes):
        if len((port := wiring.ports.outputs[name][1]).shape) > 1 and isinstance(width := facts.axes[name][-1], int):
            yield from _columns(name, port, width)
    yield from _integers(inputs)
    for name in facts.shapes:
        sizes = facts.axes[name][1:]
        if name not in inputs:
            # optimum gives images and recordings no mask. That is a limit, which the grid states.
            owed = traits.cache is not None and (facts.reads_tokens or not name.endswith("_mask"))
            yield from [f"it has no input {name}, which the source takes"] * owed
        elif any(
            isinstance(n, int) and found not in (None, n)
            for found, n in zip(inputs[name].shape[1:], sizes, strict=False)
        ):
            yield f"{name} is {inputs[name]}, and the source's processor makes {list(sizes)}"
    yield from _sizes(stage.inputs[0], inputs, wiring.fixed, traits)


def _decoder(wiring: DecoderWiring, facts: DecoderFacts, traits: ExportTraits, needed: Sequence[str]) -> Iterator[str]:
    inputs = {name: port for graph in wiring.decode for name, (_, port) in graph.inputs.items()}
    outputs = {name: port for graph in wiring.prompt for name, (_, port) in graph.outputs.items()}
    yield from _columns(wiring.output, outputs[wiring.output], facts.vocabulary)
    yield from _integers(inputs)
    if traits.cache is None:
        return
    if wiring.limits.cache != (cache := traits.cache and not traits.static_shape and facts.incremental):
        yield f"it has {'no' if cache else 'a'} cache, and the target promises {'one' if cache else 'none'}"
    yield from _sizes(wiring.decode[0].tokens, inputs, wiring.fixed, traits)
    yield from (f"it has no input {name}" for name in needed if name not in inputs)
    yield from (f"it has no output {name}" for name in traits.outputs if name not in outputs)
    for name, shape in facts.cache.items() if wiring.limits.cache and not wiring.stateful else ():
        past = inputs.get(PAST + name)
        if is_replaced(name):
            if past and None in past.shape[1:]:
                yield f"{PAST}{name} is {past}, and only its batch should be free"
            continue
        heads, _, width = shape
        if past is None or past.shape[1:2] not in ((None,), (heads,)) or past.shape[3:] not in ((None,), (width,)):
            yield f"{PAST}{name} is {past or 'missing'}, and the source has {heads} heads of width {width}"


def _columns(name: str, port: Port, width: int) -> Iterator[str]:
    if (columns := (port.shape or [None])[-1]) not in (None, width):
        yield f"{name} has {columns} {_COLUMNS} {width}"


def _integers(inputs: dict[str, Port]) -> Iterator[str]:
    for name in ("input_ids", "position_ids"):
        if name in inputs and inputs[name].dtype not in ("int64", "int32"):
            yield f"{name} is {inputs[name].dtype}, which cannot hold every value"


def _sizes(name: str, inputs: dict[str, Port], fixed: Fixed, traits: ExportTraits) -> Iterator[str]:
    if traits.cache is not None and fixed != (traits.static_shape or (None, None)):
        yield f"{name} is {inputs[name]}, and the target promises {traits.static_shape or 'any batch and length'}"
