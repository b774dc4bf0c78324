"""An artifact's ports against what the source's config implies and its target promises."""

from collections.abc import Iterator, Mapping, Sequence

from exportgate.graphs.ports import PAST, is_replaced
from exportgate.graphs.signature import Port
from exportgate.judge.evidence import Evidence
from exportgate.judge.files.module_signature import module_flaws
from exportgate.models.artifact import Artifact
from exportgate.models.graph.decoder_wiring import DecoderWiring
from exportgate.models.graph.encoder_wiring import EncoderWiring
from exportgate.pipelines.facts import DecoderFacts, EncoderFacts, Facts
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.plan.answers import Answers
from exportgate.plan.setup import ArtifactSetup

Ports = Mapping[str, Port]
_BROKEN = "The signature is not as promised"


def signature_as_promised(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Its ports and opset are those that the source implies and the target promises."""
    artifact, facts = setup.artifact, setup.source.facts
    flaws = [*artifact.flaws, *_unmasked_filler(artifact)]
    if artifact.wiring.module and facts.module:
        flaws += module_flaws(artifact.wiring.module, facts.module, artifact.traits)
    for flaw in flaws:
        return Evidence(problems=[f"It cannot be served: {flaw}."], ends_the_cell=True)
    for problem in _other_widths(artifact, facts):
        # Its outputs cannot be laid beside the source's, so no other check has anything to add.
        conclusion = "It is most likely an export of another model, so its other checks are not run."
        return Evidence(problems=[f"{_BROKEN}: {problem}. {conclusion}"], ends_the_cell=True)

    wiring, traits = artifact.wiring, artifact.traits
    broken: list[str] = []
    if wiring.encoder and facts.encoder:
        broken += _encoder_problems(wiring.encoder, facts.encoder, traits)
    if wiring.decoder and facts.decoder:
        # After an encoder, a decoder is never padded on the left, and so needs no mask.
        needs_mask = not wiring.encoder and "hidden" not in traits.outputs
        broken += _decoder_problems(wiring.decoder, facts.decoder, traits, needs_mask)
    problems = [f"{_BROKEN}: {problem}." for problem in broken]

    opset = artifact.loading.options.get("opset")
    for graph in artifact.graphs.values():
        if graph.opset and opset is not None and opset != graph.opset:
            problems.append(f"{graph.files[0].name} has opset {graph.opset}, and the target asks for {opset}.")
    ports = sum(len(graph.inputs) + len(graph.outputs) for graph in artifact.graphs.values())
    return Evidence.of_problems(ports, problems)


def _unmasked_filler(artifact: Artifact) -> Iterator[str]:
    """Yield a flaw for an encoder of text that has to be padded, and cannot be told where."""
    encoder = artifact.wiring.encoder
    if encoder and encoder.fixed.length and "attention_mask" not in encoder.ports.inputs:
        yield (
            f"it takes exactly {encoder.fixed.length} tokens and no attention_mask, so it reads the padding of any "
            "shorter text. Export it with the mask"
        )


def _other_widths(artifact: Artifact, facts: Facts) -> Iterator[str]:
    """Yield the outputs whose last axis is not the source's."""
    encoder, decoder = artifact.wiring.encoder, artifact.wiring.decoder
    widths: list[tuple[str, Port, int | str]] = []
    if encoder and facts.encoder:
        for name in (encoder.output, *encoder.beside):
            if name in facts.encoder.axes:
                _, port = encoder.ports.outputs[name]
                if len(port.shape) > 1:
                    widths.append((name, port, facts.encoder.axes[name][-1]))
    if decoder and facts.decoder:
        widths.append((decoder.output, _decoder_outputs(decoder)[decoder.output], facts.decoder.vocabulary))
    for name, port, width in widths:
        columns = port.shape[-1] if port.shape else None
        if isinstance(width, int) and columns not in (None, width):
            yield f"{name} has {columns} columns, and the source's has {width}"


def _encoder_problems(wiring: EncoderWiring, facts: EncoderFacts, traits: ExportTraits) -> Iterator[str]:
    inputs = {name: port for name, (_, port) in wiring.ports.inputs.items()}
    yield from _narrow_integers(inputs)
    for name in facts.shapes:
        sizes = facts.axes[name][1:]
        if name in inputs:
            pairs = zip(inputs[name].shape[1:], sizes, strict=False)
            if any(isinstance(size, int) and found not in (None, size) for found, size in pairs):
                yield f"{name} is {inputs[name]}, and the source's processor makes {list(sizes)}"
        # optimum gives images and recordings no mask. That is a limit, which the notes state.
        elif _is_promised(traits) and (facts.reads_tokens or not name.endswith("_mask")):
            yield f"it has no input {name}, which the source takes"
    fixed = (*wiring.fixed, *(size for _, size in wiring.limits.fixed_axes))
    yield from _fixed_sizes(wiring.stage.inputs[0], inputs, fixed, traits)


def _decoder_problems(
    wiring: DecoderWiring, facts: DecoderFacts, traits: ExportTraits, needs_mask: bool
) -> Iterator[str]:
    inputs = {name: port for graph in wiring.decode for name, (_, port) in graph.inputs.items()}
    yield from _narrow_integers(inputs)
    if not _is_promised(traits):
        return
    promises_cache = bool(traits.cache and not traits.static_shape and facts.incremental)
    if promises_cache and not wiring.limits.cache:
        yield "it has no cache, and the target promises one"
    if wiring.limits.cache and not promises_cache:
        yield "it has a cache, and the target promises none"
    yield from _fixed_sizes(wiring.decode[0].tokens, inputs, wiring.fixed, traits)
    if needs_mask and "attention_mask" not in inputs:
        yield "it has no input attention_mask"
    for name in traits.outputs:
        if name not in _decoder_outputs(wiring):
            yield f"it has no output {name}"
    if wiring.limits.cache and not wiring.stateful:
        yield from _cache_shapes(inputs, facts)


def _cache_shapes(inputs: Ports, facts: DecoderFacts) -> Iterator[str]:
    """Yield the cache's inputs that are missing, or whose shapes are not the source's."""
    for name, shape in facts.cache.items():
        past = inputs.get(PAST + name)
        if is_replaced(name):
            if past and None in past.shape[1:]:
                yield f"{PAST}{name} is {past}, and only its batch should be free"
            continue
        heads, _, width = shape
        if past is None or past.shape[1:2] not in ((None,), (heads,)) or past.shape[3:] not in ((None,), (width,)):
            yield f"{PAST}{name} is {past or 'missing'}, and the source has {heads} heads of width {width}"


def _decoder_outputs(wiring: DecoderWiring) -> Ports:
    return {name: port for graph in wiring.prompt for name, (_, port) in graph.outputs.items()}


def _is_promised(traits: ExportTraits) -> bool:
    """Return whether a target's options say what the ports are. An export made elsewhere promises nothing."""
    return traits.cache is not None


def _narrow_integers(inputs: Ports) -> Iterator[str]:
    for name in ("input_ids", "position_ids"):
        if name in inputs and inputs[name].dtype not in ("int64", "int32"):
            yield f"{name} is {inputs[name].dtype}, which cannot hold every value"


def _fixed_sizes(name: str, inputs: Ports, fixed: Sequence[int | None], traits: ExportTraits) -> Iterator[str]:
    """Yield a problem if the graph fixes other sizes than the target promises. A free one is None."""
    if _is_promised(traits) and tuple(filter(None, fixed)) != (traits.static_shape or ()):
        yield f"{name} is {inputs[name]}, and the target promises {traits.static_shape or 'any batch and length'}"
