"""A miniature: a real architecture, small, with seeded random weights under which every part of it matters."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from exportgate.core.errors import GateError, suggest, summarise
from exportgate.miniatures.config import miniature_config
from exportgate.miniatures.encoders import Respond, encoder_config, responder
from exportgate.miniatures.tokenizer import BOS, END_OF_TURN, EOS, VOCABULARY, make_tokenizer
from exportgate.miniatures.vision import vision_config, write_processor
from exportgate.samples.texts import GREETING
from exportgate.tasks import TASKS
from exportgate.tasks.base import Task

# At transformers' 0.02, a lost soft-cap moves logits by less than fp32 noise. At 0.4 the noise itself is large.
# The smaller ones are for architectures that amplify noise too much at the first.
_SPREADS = (0.15, 0.05, 0.015)
_MOST_NOISE = 2e-4
_MOST_PARAMETERS = 30_000_000
_TRIAL_TOKENS = 16
# In these, biases would drown out the embedding, and attention would find every token alike.
_LOUDER_EMBEDDING = {"roformer": 4, "zaya": 16}
# In these, an image fades to nothing on its way through batch norms that have seen none.
_FADING = ("mobilenet_v1", "mobilenet_v2", "mobilevit", "mobilevitv2")


def write_miniature(model_type: str, name: str | None, folder: Path, layers: int | None = None) -> None:
    """For the task of that `name`, or else the type's own. With no number of `layers`, it has one of each kind."""
    task = _task_of(model_type, name)
    pipeline, tokenizer = task.pipeline, make_tokenizer(pairs=bool(task.pipeline.encoder))
    try:
        for spread in _SPREADS:
            shrink = vision_config if pipeline.has_vision else miniature_config
            config = encoder_config(model_type, task, layers) if pipeline.encoder else shrink(model_type, layers)
            model = _random_model(config, task.auto_classes[-1], spread)
            processor, shape = task.modality.miniature(getattr(config, "encoder", config)) or (None, None)
            respond = responder(task, shape) if pipeline.encoder else _causal
            if shape and model_type in _FADING:
                _settle_norms(model, shape)
            if _noise(model, respond) < _MOST_NOISE:
                break
        if pipeline.decoder:
            opening = [BOS] if pipeline.encoder else tokenizer(GREETING)["input_ids"]
            if model_type == "whisper":
                # OpenVINO GenAI needs both. Every id after this one would be a timestamp, so it is the last.
                model.generation_config.is_multilingual = False
                model.generation_config.no_timestamps_token_id = VOCABULARY - 1
                # With this flag, transformers would drop them as it loads the file.
                model.generation_config._from_model_config = False
                opening.append(VOCABULARY - 1)
            reply = _make_talkative(model, respond, opening)
            # A random model may never say its end token. Ending on one that it does say gives the stopping check work.
            late = list(dict.fromkeys(reply))[-1]
            model.generation_config.eos_token_id = list(dict.fromkeys([EOS, END_OF_TURN, late]))
        if pipeline.has_vision:
            write_processor(model, folder)
            tokenizer = None
        elif not pipeline.encoder and type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = _with_other_parts(model, config)
    except GateError:
        raise
    except Exception as error:
        raise GateError(f"Cannot make a miniature of {model_type}: {summarise(error)}. Use a checkpoint.") from None
    for part in (model, processor, tokenizer if pipeline.decoder else task.modality.miniature_tokenizer(tokenizer)):
        if part is not None:
            part.save_pretrained(folder)


def _task_of(model_type: str, name: str | None) -> Task:
    tasks = [TASKS[name]] if name else list(TASKS.values())
    variants, offered = [kind for each in tasks for kind in each.variants], list[str]()
    for task in (kind for each in tasks for kind in (each, *each.variants)):
        known = getattr(transformers, task.auto_classes[-1])._model_mapping._model_mapping
        # A decoder of images is put together from two types, so only those that the task lists can be made.
        types = task.miniatures if task.pipeline.decoder and "pixel_values" in task.modality.inputs else list(known)
        if model_type in types and (task not in variants or str(known[model_type]).endswith(task.class_endings)):
            return task
        offered += types
    hint = suggest(model_type, offered)
    raise GateError(f"There is no miniature of the model type {model_type!r}{f' for {name}' if name else ''}. {hint}")


def _causal(model: Any, ids: torch.Tensor) -> Any:
    return model(input_ids=ids, use_cache=False).logits


def _random_model(config: Any, auto_class: str, spread: float) -> Any:
    def make() -> Any:
        return getattr(transformers, auto_class).from_config(config, dtype=torch.float32, attn_implementation="eager")

    with torch.device("meta"):
        size = make().num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"its config has sizes that were not recognised, which leave {size:,} parameters")
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                # Vectors keep their centre: a norm's weight starts at 1 in some models, and at 0 in others.
                noise = torch.randn_like(parameter) * spread
                parameter.copy_(noise if parameter.dim() > 1 else parameter + noise)
        if gain := _LOUDER_EMBEDDING.get(config.model_type):
            model.get_input_embeddings().weight.mul_(gain)
        for module in model.modules():
            # Gemma 4 leaves the scaling of attention scores to its query norm. At 1, attention is all but one-hot.
            if getattr(module, "scaling", None) == 1 and hasattr(getattr(module, "q_norm", None), "weight"):
                module.q_norm.weight.mul_(module.q_norm.weight.numel() ** -0.5)
            # T5 leaves it to the size of its query weights.
            if hasattr(module, "relative_attention_num_buckets") and hasattr(module, "q"):
                module.q.weight.mul_(module.key_value_proj_dim**-0.5)
            # DeepSeek-V4 looks up each token's experts in a table, which starts as zeros.
            if (table := getattr(module, "tid2eid", None)) is not None:
                table.copy_(torch.rand(len(table), module.num_experts).argsort()[:, : table.shape[1]])
            # RoFormer keeps its sines and cosines as a weight. Small random ones would flatten attention.
            if type(module).__name__ == "RoFormerSinusoidalPositionalEmbedding":
                module.weight.copy_(module.create_weight())
            if hasattr(module, "A_log"):
                _remember(module)
            if hasattr(module, "query_position_embeddings"):
                _look_around(module)
    return model


@torch.no_grad()
def _settle_norms(model: Any, shape: tuple[int, ...]) -> None:
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    model(torch.randn(16, *shape) * torch.rand(16, 1, 1, 1) + torch.randn(16, shape[0], 1, 1) / 2)
    model.eval()


def _with_other_parts(text: Any, config: Any) -> Any:
    """transformers loads some language models only out of the checkpoint of a whole vision-language model."""
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.get_decoder().load_state_dict(text.model.state_dict())
    whole.get_output_embeddings().load_state_dict(text.get_output_embeddings().state_dict())
    whole.generation_config = text.generation_config
    return whole


def _remember(layer: Any) -> None:
    """As transformers starts them, some recurrent layers forget within one token, and others hardly write at all."""
    layer.A_log.uniform_(-3, 0)
    for name, parameter in layer.named_parameters():
        if name in ("dt_bias", "dt_proj.bias", "dt_proj_bias"):
            parameter.uniform_(-2, 0)
        # What is written and what is read both pass through the convolution.
        elif name.endswith("conv1d.weight"):
            parameter.normal_(std=0.5)


def _look_around(detector: Any) -> None:
    """Left as they are, an image's features drown out their positions, and all the queries find the same box."""
    for name, parameter in detector.named_parameters():
        if parameter.dim() == 4:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        elif name.startswith("query_position_embeddings"):
            parameter.normal_(std=4)
        elif (name.startswith("encoder.") and name.endswith(("o_proj.weight", "fc2.weight"))) or name.endswith("bias"):
            parameter.mul_(0.3)


@torch.no_grad()
def _noise(model: Any, respond: Respond) -> float:
    """How far its logits move, relative to their size, when every weight moves by one rounding step."""
    ids = torch.randint(20, 300, (1, 128))
    nudged = copy.deepcopy(model)
    for parameter in nudged.parameters():
        if parameter.is_floating_point():
            parameter.copy_(torch.nextafter(parameter, torch.randn_like(parameter)))
    before, after = (respond(each, ids) for each in (model, nudged))
    return float((after - before).abs().max() / before.square().mean().sqrt())


@torch.no_grad()
def _make_talkative(model: Any, respond: Respond, prompt: list[int]) -> list[int]:
    """A large tied embedding makes a model repeat its input for ever. Shrink it until the reply varies."""
    for _ in range(5):
        tokens = list(prompt)
        for _ in range(_TRIAL_TOKENS):
            tokens.append(int(respond(model, torch.tensor([tokens]))[0, -1].argmax()))
        reply = tokens[len(prompt) :]
        if len(set(reply)) >= _TRIAL_TOKENS // 2:
            break
        (model.get_decoder() if model.config.is_encoder_decoder else model).get_input_embeddings().weight.mul_(0.5)
    return reply
