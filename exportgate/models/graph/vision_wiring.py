"""Which graphs and ports serve the two stages before a vision-language model's decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from exportgate.core.errors import GateError
from exportgate.graphs.signature import Graph, Port
from exportgate.models.graph.ports import GraphPorts, require_known, with_output
from exportgate.pipelines.facts import VisionFacts
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_FEATURES, PER_LAYER

# By this input a PyTorch model, which is all the stages in one, is told the token of the image that it is shown.
IMAGE_TOKEN = "image"


@dataclass(frozen=True)
class VisionWiring:
    tower: GraphPorts
    # None where the decoder puts images among its embeddings itself.
    embed: GraphPorts | None


def wire_vision(
    ports: Mapping[str, GraphPorts], graphs: Mapping[str, Graph], facts: VisionFacts
) -> tuple[VisionWiring, dict[str, GraphPorts]]:
    """And the decoder's graphs."""
    if IMAGE_TOKEN in (whole := ports["model"]).inputs:
        inputs = {name: (name, Port(each.dtype, ())) for name, each in facts.inputs.items()}
        tower = replace(whole, inputs={**inputs, IMAGE_TOKEN: whole.inputs[IMAGE_TOKEN]})
        rest = {name: port for name, port in whole.inputs.items() if name != IMAGE_TOKEN}
        return VisionWiring(tower, None), {"model": replace(whole, inputs=rest)}
    if "vision" not in ports:
        raise GateError(
            f"{graphs['model'].files[0].name} is one graph, and this model also reads images. Give the folder that "
            'holds vision_encoder, embed_tokens and the decoder, or check its text alone with task = "text-generation".'
        )
    tower, embed = with_output(ports["vision"], IMAGE_FEATURES, facts.width), ports["embed"]
    if len(embed.inputs) == 1:
        embed = replace(embed, inputs={"input_ids": next(iter(embed.inputs.values()))})
    embed = with_output(embed, EMBEDS, facts.width)
    require_known(tower, graphs["vision"], list(facts.inputs), IMAGE_FEATURES)
    require_known(embed, graphs["embed"], ["input_ids"], EMBEDS)
    for name, maker in ((PER_LAYER, embed), (DEEPSTACK, tower)):
        if name in whole.inputs:
            require_known(maker, graphs[maker.role], list(maker.inputs), name)
    return VisionWiring(tower, embed), {role: each for role, each in ports.items() if role not in ("vision", "embed")}
