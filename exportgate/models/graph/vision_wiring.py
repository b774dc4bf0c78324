"""Works out how to feed the two stages before a vision-language model's decoder: a vision encoder and an embedding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from exportgate.core.errors import GateError
from exportgate.graphs.signature import Graph, Port
from exportgate.models.graph.ports import GraphPorts, NamedPort, with_output_recognised
from exportgate.models.graph.required_ports import require_ports
from exportgate.pipelines.facts import VisionFacts
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_FEATURES, PER_LAYER

# By this input a PyTorch model, which is all the stages in one, is told the token of the image that it is to encode.
IMAGE_TOKEN = "image"


@dataclass(frozen=True)
class VisionWiring:
    """The graphs that make a vision-language model's input embeddings."""

    # The vision encoder, which makes an image's features.
    encoder: GraphPorts
    # The graph that embeds tokens. It is None where the decoder does that itself, and puts the images among them.
    embed: GraphPorts | None


def wire_vision(
    ports: Mapping[str, GraphPorts], graphs: Mapping[str, Graph], facts: VisionFacts
) -> tuple[VisionWiring, dict[str, GraphPorts]]:
    """Return the wiring of the two stages, and the ports that are left for the decoder, by role."""
    decoder = ports["model"]
    if IMAGE_TOKEN in decoder.inputs:
        return _wire_whole_model(decoder, facts)
    if "vision" not in ports:
        raise GateError(
            f"{graphs['model'].files[0].name} is one graph, and this model also reads images. Give the folder that "
            'holds vision_encoder, embed_tokens and the decoder, or check its text alone with task = "text-generation".'
        )

    encoder = with_output_recognised(ports["vision"], IMAGE_FEATURES, facts.width)
    embed = with_output_recognised(ports["embed"], EMBEDS, facts.width)
    if len(embed.inputs) == 1:
        # A lone input can only be the ids, whatever its name.
        (ids,) = embed.inputs.values()
        embed = replace(embed, inputs={"input_ids": ids})
    require_ports(encoder, graphs["vision"], list(facts.inputs), [IMAGE_FEATURES])
    require_ports(embed, graphs["embed"], ["input_ids"], [EMBEDS])
    if PER_LAYER in decoder.inputs:
        require_ports(embed, graphs["embed"], list(embed.inputs), [PER_LAYER])
    if DEEPSTACK in decoder.inputs:
        require_ports(encoder, graphs["vision"], list(encoder.inputs), [DEEPSTACK])

    left_for_decoder = {role: each for role, each in ports.items() if role not in ("vision", "embed")}
    return VisionWiring(encoder, embed), left_for_decoder


def _wire_whole_model(whole: GraphPorts, facts: VisionFacts) -> tuple[VisionWiring, dict[str, GraphPorts]]:
    """Return a PyTorch model's ports as those of a vision encoder and those of a decoder."""
    decoder_inputs = dict(whole.inputs)
    encoder_inputs = {name: NamedPort(name, Port(each.dtype, ())) for name, each in facts.inputs.items()}
    encoder_inputs[IMAGE_TOKEN] = decoder_inputs.pop(IMAGE_TOKEN)
    wiring = VisionWiring(encoder=replace(whole, inputs=encoder_inputs), embed=None)
    return wiring, {"model": replace(whole, inputs=decoder_inputs)}
