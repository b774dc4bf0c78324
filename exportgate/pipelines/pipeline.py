"""A model as named stages: graphs that run once, then a graph that runs at each step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from exportgate.graphs.signature import Graph, SizeThreshold

_STEP = ("input_ids", "attention_mask", "position_ids", "cache_position", "beam_idx", "use_cache_branch")
# What a graph with a static cache may take in place of cache_position and the mask.
_STATIC = ("write_indices", "nonpad_kv_seqlen")
# The name of an output that holds probabilities where the source has logits.
PROBABILITIES = "probabilities"
# What passes between a vision-language model's graphs. Only some models have the last two.
IMAGE_FEATURES, EMBEDS, PER_LAYER, DEEPSTACK = (
    "image_features",
    "inputs_embeds",
    "per_layer_inputs",
    "deepstack_features",
)


@dataclass(frozen=True)
class Stage:
    # Its key among an artifact's graphs.
    role: str
    # What it can be fed beside a cache, in their usual order. The first is needed.
    inputs: tuple[str, ...]
    output: str
    each_step: bool = False
    # Whether its output has a vector for each position of a row, and not one for the row.
    per_position: bool = True
    # Further outputs that are compared on every probe: those that the answer needs, and those that an export may lack.
    beside: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    # Whether an encoder's output holds, at each position, the logits of a choice.
    holds_logits: bool = False


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...]
    # File names by role, the layouts that serving code prefers first.
    layouts: tuple[Mapping[str, str], ...] = ({"model": "model"},)
    # Whether its decoder's embeddings come from two graphs before it: one for each image, and one for each step.
    has_vision: bool = False

    @property
    def encoder(self) -> Stage | None:
        return next((stage for stage in self.stages if not stage.each_step), None)

    @property
    def decoder(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.each_step), None)

    def file_names(self, ending: str) -> list[dict[str, str]]:
        """Of each layout, for an ending such as `_q4.onnx`. OpenVINO's names are ONNX's with a prefix."""
        return [
            {role: f"{prefix}{name}{ending}" for role, name in names.items()}
            for names in self.layouts
            for prefix in ("", "openvino_")
        ]

    def find_files(self, folder: Path, suffix: str) -> dict[str, Path]:
        """The first layout whose files are all there."""
        layouts = ({role: folder / name for role, name in names.items()} for names in self.file_names(suffix))
        return next((files for files in layouts if all(map(Path.is_file, files.values()))), {})


@dataclass(frozen=True)
class ExportTraits:
    """What a target's options say that its graphs are. For an export made elsewhere, its names and entry say."""

    cache: bool | None = None
    static_shape: tuple[int, int] | None = None
    # Outputs beside the main one. `hidden` is that of `layer`, or else of the last layer but one.
    outputs: tuple[str, ...] = ()
    layer: int | None = None
    # The output that stands for a main one which it lacks, and the functions that are baked in after outputs.
    main: str = ""
    transforms: tuple[tuple[str, str], ...] = ()
    takes_positions: bool = False
    # The batch sizes and lengths that its graphs treat specially; None if they cannot be read.
    size_thresholds: tuple[SizeThreshold, ...] | None = ()

    def with_thresholds_of(self, graphs: Mapping[str, Graph]) -> "ExportTraits":
        """Return the traits with the size thresholds of an artifact's graphs, which are given by role."""
        found: set[SizeThreshold] = set()
        for role, graph in graphs.items():
            # A vision encoder's sizes count tiles and patches, which the processor chooses and a probe cannot.
            if role == "vision":
                continue
            if graph.size_thresholds is None:
                return replace(self, size_thresholds=None)
            found.update(graph.size_thresholds)
        return replace(self, size_thresholds=tuple(sorted(found)))


_ONE_DECODER = ({"model": "decoder_model_merged"}, {"model": "decoder_model", "decode": "decoder_with_past_model"})


def encoder_only(inputs: tuple[str, ...], output: str, per_position: bool) -> Pipeline:
    return Pipeline((Stage("model", inputs, output, per_position=per_position),))


def decoder_only() -> Pipeline:
    layouts = ({"model": "model"}, *_ONE_DECODER, {"model": "backbone", "head": "lm_head"})
    return Pipeline((Stage("model", (*_STEP, *_STATIC), "logits", each_step=True),), layouts)


def vision_language() -> Pipeline:
    step = Stage("model", (EMBEDS, *_STEP, *_STATIC, "token_type_ids", PER_LAYER, DEEPSTACK), "logits", each_step=True)
    names = ("decoder_model", "decoder_model_merged")
    ours = ({"vision": "vision_encoder", "embed": "embed_tokens", "model": name} for name in names)
    intel = {"vision": "vision_embeddings_model", "embed": "text_embeddings_model", "model": "language_model"}
    return Pipeline((step,), (*ours, intel), has_vision=True)


def encoder_decoder(inputs: tuple[str, ...]) -> Pipeline:
    """Our exports work out cross-attention's keys and values once, in a graph between the two."""
    step = (_STEP[0], "encoder_hidden_states", "encoder_attention_mask", *_STEP[1:])
    layouts = ({"cross": "cross_attention_model", "model": "decoder_model"}, *_ONE_DECODER, {"model": "decoder_model"})
    return Pipeline(
        (Stage("encoder", inputs, "last_hidden_state"), Stage("model", step, "logits", each_step=True)),
        tuple({"encoder": "encoder_model", **layout} for layout in layouts),
    )
