"""A miniature: a real architecture, small, with seeded random weights under which every part of it matters."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from exportgate.errors import GateError, summarise
from exportgate.matrix.table import suggest
from exportgate.sources.miniature_config import miniature_config
from exportgate.sources.miniature_tokenizer import END_OF_TURN, EOS, GREETING, make_tokenizer

# At transformers' 0.02, a lost soft-cap moves logits by less than fp32 noise. At 0.4 the noise itself is large.
# The smaller ones are for architectures that amplify noise too much at the first.
_SPREADS = (0.15, 0.05, 0.015)
_MOST_NOISE = 2e-4
_MOST_PARAMETERS = 30_000_000
_TRIAL_TOKENS = 16


def write_miniature(model_type: str, folder: Path) -> None:
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = suggest(model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise GateError(f"transformers has no causal language model of type {model_type!r}. {hint}")
    tokenizer = make_tokenizer()
    try:
        for spread in _SPREADS:
            model = _random_model(miniature_config(model_type), spread)
            if _noise(model) < _MOST_NOISE:
                break
        reply = _make_talkative(model, tokenizer(GREETING)["input_ids"])
    except GateError:
        raise
    except Exception as error:
        raise GateError(f"Cannot make a miniature of {model_type}: {summarise(error)}. Use a checkpoint.") from None
    # A random model may never say its end token. Ending on one that it does say gives the stopping check work.
    late = list(dict.fromkeys(reply))[-1]
    model.generation_config.eos_token_id = list(dict.fromkeys([EOS, END_OF_TURN, late]))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _random_model(config: Any, spread: float) -> Any:
    def make() -> Any:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")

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
        for module in model.modules():
            # Gemma 4 leaves the scaling of attention scores to its query norm. At 1, attention is all but one-hot.
            if getattr(module, "scaling", None) == 1 and hasattr(getattr(module, "q_norm", None), "weight"):
                module.q_norm.weight.mul_(module.q_norm.weight.numel() ** -0.5)
    return model


@torch.no_grad()
def _noise(model: Any) -> float:
    """How far its logits move, relative to their size, when every weight moves by one rounding step."""
    ids = torch.randint(20, 300, (1, 128))
    nudged = copy.deepcopy(model)
    for parameter in nudged.parameters():
        if parameter.is_floating_point():
            parameter.copy_(torch.nextafter(parameter, torch.randn_like(parameter)))
    before, after = (each(input_ids=ids, use_cache=False).logits for each in (model, nudged))
    return float((after - before).abs().max() / before.square().mean().sqrt())


@torch.no_grad()
def _make_talkative(model: Any, prompt: list[int]) -> list[int]:
    """A large tied embedding makes a model repeat its input for ever. Shrink it until the reply varies."""
    for _ in range(5):
        tokens = list(prompt)
        for _ in range(_TRIAL_TOKENS):
            tokens.append(int(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
        reply = tokens[len(prompt) :]
        if len(set(reply)) >= _TRIAL_TOKENS // 2:
            break
        model.get_input_embeddings().weight.mul_(0.5)
    return reply
