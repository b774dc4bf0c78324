"""Builds a model with seeded random weights, under which a fault in any part of it shows in its outputs."""

from typing import Any

import torch
import transformers

_MOST_PARAMETERS = 30_000_000
# In these types, biases would drown out the embedding, and attention would find every token alike.
_EMBEDDING_GAINS = {"roformer": 4, "zaya": 16}
# How many random images a batch norm's statistics are taken from.
_BATCH_NORM_IMAGES = 16


def random_model(config: Any, auto_class: str, spread: float) -> Any:
    """Return the config's model, whose weights are drawn with a standard deviation of `spread`.

    This seeds PyTorch's global generator, so whatever is drawn next is the same each time too.
    """
    with torch.device("meta"):
        size = _build(config, auto_class).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"its config has sizes that were not recognised, which leave {size:,} parameters")

    torch.manual_seed(0)
    model = _build(config, auto_class).eval()
    with torch.no_grad():
        _draw_weights(model, spread)
        if config.model_type in _EMBEDDING_GAINS:
            model.get_input_embeddings().weight.mul_(_EMBEDDING_GAINS[config.model_type])
        for module in model.modules():
            _adjust_attention(module)
            _fill_fixed_tables(module)
            if hasattr(module, "A_log"):
                _lengthen_memory(module)
            if hasattr(module, "query_position_embeddings"):
                _separate_detector_queries(module)
    return model


@torch.no_grad()
def settle_batch_norms(model: Any, image_shape: tuple[int, ...]) -> None:
    """Give the model's batch norms the statistics of random images, of varied contrast and colour."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
            module.momentum = 1.0
    pixels = torch.randn(_BATCH_NORM_IMAGES, *image_shape)
    contrasts = torch.rand(_BATCH_NORM_IMAGES, 1, 1, 1)
    colours = torch.randn(_BATCH_NORM_IMAGES, image_shape[0], 1, 1) / 2
    model(pixels * contrasts + colours)
    model.eval()


def _build(config: Any, auto_class: str) -> Any:
    return getattr(transformers, auto_class).from_config(config, dtype=torch.float32, attn_implementation="eager")


def _draw_weights(model: Any, spread: float) -> None:
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            continue
        noise = torch.randn_like(parameter) * spread
        if parameter.dim() > 1:
            parameter.copy_(noise)
        else:
            # A vector keeps its centre: a norm's weight starts at 1 in some models, and at 0 in others.
            parameter.add_(noise)


def _adjust_attention(module: Any) -> None:
    """Scale down the queries of attention that does not scale its own scores, and would be all but one-hot."""
    # Gemma 4 leaves that scaling to its query norm.
    query_norm: Any = getattr(module, "q_norm", None)
    if getattr(module, "scaling", None) == 1 and hasattr(query_norm, "weight"):
        query_norm.weight.mul_(query_norm.weight.numel() ** -0.5)
    # T5 leaves it to the size of its query weights.
    if hasattr(module, "relative_attention_num_buckets") and hasattr(module, "q"):
        module.q.weight.mul_(module.key_value_proj_dim**-0.5)


def _fill_fixed_tables(module: Any) -> None:
    """Fill the tables that are kept among a model's weights, and that training does not change."""
    # DeepSeek-V4 looks up each token's experts in a table, which starts as zeros.
    expert_table = getattr(module, "tid2eid", None)
    if expert_table is not None:
        tokens, choices = expert_table.shape
        shuffled_experts = torch.rand(tokens, module.num_experts).argsort()
        expert_table.copy_(shuffled_experts[:, :choices])
    # RoFormer keeps its sines and cosines as a weight. Small random ones would flatten attention.
    if type(module).__name__ == "RoFormerSinusoidalPositionalEmbedding":
        module.weight.copy_(module.create_weight())


def _lengthen_memory(layer: Any) -> None:
    """Make a recurrent layer's state matter.

    As transformers starts them, some such layers forget within one token, and others hardly write at all.
    """
    layer.A_log.uniform_(-3, 0)
    for name, parameter in layer.named_parameters():
        if name in ("dt_bias", "dt_proj.bias", "dt_proj_bias"):
            parameter.uniform_(-2, 0)
        elif name.endswith("conv1d.weight"):
            # What is written and what is read both pass through the convolution.
            parameter.normal_(std=0.5)


def _separate_detector_queries(detector: Any) -> None:
    """Make a detector's queries find different boxes. Otherwise an image's features drown out their positions."""
    for name, parameter in detector.named_parameters():
        is_convolution = parameter.dim() == 4
        is_encoder_output = name.startswith("encoder.") and name.endswith(("o_proj.weight", "fc2.weight"))
        if is_convolution:
            fan_in = parameter[0].numel()
            parameter.normal_(std=fan_in**-0.5)
        elif name.startswith("query_position_embeddings"):
            parameter.normal_(std=4)
        elif is_encoder_output or name.endswith("bias"):
            parameter.mul_(0.3)
