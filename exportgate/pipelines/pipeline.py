"""A model as named stages: graphs that run once, then a graph that runs at each step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from exportgate.graphs.signature import Graph, SizeThreshold

# What a decoder may take at each step, beside its tokens and its cache.
_STEP_INPUTS = ("attention_mask", "position_ids", "cache_position", "beam_idx", "use_cache_branch")
# What a graph with a static cache may take in place of cache_position and the mask.
_STATIC_CACHE_INPUTS = ("write_indices", "nonpad_kv_seqlen")
# The name of an output that holds probabilities where the source has logits.
PROBABILITIES = "probabilities"
# What passes between a vision-language model's graphs. Only some models have the last two.
IMAGE_FEATURES = "image_features"
EMBEDS = "inputs_embeds"
PER_LAYER = "per_layer_inputs"
DEEPSTACK = "deepstack_features"
# A vision encoder whose features end in padding says by this output how many of the rows are the image's.
IMAGE_TOKEN_COUNT = "image_token_count"
# optimum's layouts of a decoder: one graph for every step, or one for the prompt and one for the steps after it.
_OPTIMUM_DECODERS = ({"model": "decoder_model_merged"}, {"model": "decoder_model", "decode": "decoder_with_past_model"})
# What `export_for_generation` of transformers.exporters writes.
_TRANSFORMERS_DECODER = {"model": "prefill", "decode": "decode"}


@dataclass(frozen=True)
class Stage:
    """One part of a model that is exported and run by itself: an encoder, or a decoder."""

    # Its key among an artifact's graphs.
    role: str
    # What it can be fed beside a cache, in their usual order. The first is needed.
    inputs: tuple[str, ...]
    output: str
    # Whether it runs at each step of generation, as a decoder does, and not once.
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
    """The stages of a kind of model, and the names that their files may have."""

    stages: tuple[Stage, ...]
    # Each layout has the stems of its graphs' files, by role. Those that serving code prefers come first.
    layouts: tuple[Mapping[str, str], ...] = ({"model": "model"},)
    # Whether its decoder's embeddings come from two graphs before it: one for each image, and one for each step.
    has_vision: bool = False

    @property
    def encoder(self) -> Stage | None:
        """The stage that runs once, if there is one."""
        return next((stage for stage in self.stages if not stage.each_step), None)

    @property
    def decoder(self) -> Stage | None:
        """The stage that runs at each step, if there is one."""
        return next((stage for stage in self.stages if stage.each_step), None)

    def file_names(self, ending: str) -> list[dict[str, str]]:
        """Return each layout's file names by role, for an ending such as `_q4.onnx`."""
        layouts = []
        for stems in self.layouts:
            # OpenVINO's names are ONNX's with a prefix.
            for prefix in ("", "openvino_"):
                layouts.append({role: f"{prefix}{stem}{ending}" for role, stem in stems.items()})
        return layouts

    def find_files(self, folder: Path, suffix: str) -> dict[str, Path]:
        """Return the files, by role, of the first layout that is whole in the folder. There may be none."""
        for names in self.file_names(suffix):
            files = {role: folder / name for role, name in names.items()}
            if all(file.is_file() for file in files.values()):
                return files
        return {}


def main_trait(output: str) -> str:
    """Return `ExportTraits.main` for an export whose first checked output has this name."""
    return "" if output in ("logits", "last_hidden_state") else output


@dataclass(frozen=True)
class ExportTraits:
    """What an export's graphs are meant to be.

    For one of ours, that comes from its target's options. For one made elsewhere, it comes from its ports' names and
    its entry in models.toml.
    """

    # Whether it promises a cache; None for an export that was made elsewhere.
    cache: bool | None = None
    # The batch size and then each other free size, such as the length, if they are fixed.
    static_shape: tuple[int, ...] | None = None
    # Outputs beside the main one. `hidden` is that of `layer`, or else of the last layer but one.
    outputs: tuple[str, ...] = ()
    layer: int | None = None
    # The output that is compared if it lacks the usual one, such as probabilities in place of logits.
    main: str = ""
    # Pairs of an output's name and the function of `transforms.py` that is baked in after it.
    transforms: tuple[tuple[str, str], ...] = ()
    # Whether its decoder has a port for position_ids.
    takes_positions: bool = False
    # Whether those may have gaps. If not, a row may still start at any position.
    takes_gaps: bool = True
    # The batch sizes and lengths that its graphs treat specially; None if they cannot be read.
    size_thresholds: tuple[SizeThreshold, ...] | None = ()

    def with_those_of(self, graphs: Mapping[str, Graph]) -> "ExportTraits":
        """Return the traits with what an artifact's graphs, which are given by role, say of gaps and of sizes."""
        return replace(self._with_thresholds_of(graphs), takes_gaps=graphs["model"].takes_gaps)

    def _with_thresholds_of(self, graphs: Mapping[str, Graph]) -> "ExportTraits":
        found: set[SizeThreshold] = set()
        for role, graph in graphs.items():
            # A vision encoder's sizes count tiles and patches, which the processor chooses and a probe cannot.
            if role == "vision":
                continue
            if graph.size_thresholds is None:
                return replace(self, size_thresholds=None)
            found.update(graph.size_thresholds)
        return replace(self, size_thresholds=tuple(sorted(found)))


def encoder_only(inputs: tuple[str, ...], output: str, per_position: bool) -> Pipeline:
    """Return the pipeline of a model that answers in one call, such as a classifier."""
    return Pipeline((Stage("model", inputs, output, per_position=per_position),))


def decoder_only() -> Pipeline:
    """Return the pipeline of a causal language model."""
    decoder = Stage("model", ("input_ids", *_STEP_INPUTS, *_STATIC_CACHE_INPUTS), "logits", each_step=True)
    layouts = ({"model": "model"}, *_OPTIMUM_DECODERS, {"model": "backbone", "head": "lm_head"}, _TRANSFORMERS_DECODER)
    return Pipeline((decoder,), layouts)


def vision_language() -> Pipeline:
    """Return the pipeline of a decoder whose embeddings come from a vision encoder and a table of tokens."""
    inputs = (EMBEDS, "input_ids", *_STEP_INPUTS, *_STATIC_CACHE_INPUTS, "token_type_ids", PER_LAYER, DEEPSTACK)
    decoder = Stage("model", inputs, "logits", each_step=True)
    layouts = (
        {"vision": "vision_encoder", "embed": "embed_tokens", "model": "decoder_model"},
        {"vision": "vision_encoder", "embed": "embed_tokens", "model": "decoder_model_merged"},
        # optimum-intel's names.
        {"vision": "vision_embeddings_model", "embed": "text_embeddings_model", "model": "language_model"},
    )
    return Pipeline((decoder,), layouts, has_vision=True)


def encoder_decoder(inputs: tuple[str, ...]) -> Pipeline:
    """Return the pipeline of an encoder with these inputs, and a decoder that attends to its output."""
    encoder = Stage("encoder", inputs, "last_hidden_state")
    decoder_inputs = ("input_ids", "encoder_hidden_states", "encoder_attention_mask", *_STEP_INPUTS)
    decoder = Stage("model", decoder_inputs, "logits", each_step=True)
    # Our exports work out cross-attention's keys and values once, in a graph between the two.
    ours = {"cross": "cross_attention_model", "model": "decoder_model"}
    decoder_layouts = (ours, *_OPTIMUM_DECODERS, {"model": "decoder_model"})
    return Pipeline((encoder, decoder), tuple({"encoder": "encoder_model", **layout} for layout in decoder_layouts))
