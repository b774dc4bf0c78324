"""Writes the fp32 checkpoint that a base and its adapter make together. This runs in a worker."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from exportgate.core.errors import GateError, summarise
from exportgate.sources.adapter_files import MERGEABLE_ADVICE
from exportgate.sources.adapter_loading import load_adapted
from exportgate.sources.checkpoint import Adapter
from exportgate.sources.config_files import read_json
from exportgate.sources.free_space import require_disk
from exportgate.sources.pretrained import TOKENIZER_FILES, companion_files, copy_companions

# These files only make sense together, so all of them come from the adapter or all from the base.
_VOCABULARY_SET = (*TOKENIZER_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json")


@torch.no_grad()
def write_merged(adapter: Adapter, folder: Path) -> None:
    """Merge the adapter into its base, and save the result in `folder` with its tokenizer and settings."""
    model = _merge(adapter)
    weights = _known_weights(model, adapter)
    cure = "Free some space, as with `exportgate gc`, or choose another --store."
    require_disk(folder, sum(weight.nbytes for weight in model.parameters()), "The merged checkpoint", cure)
    # save_pretrained refuses sampling settings that it loaded without complaint. The source's file is copied instead.
    if model.can_generate():
        model.generation_config = type(model.generation_config)()
    model.save_pretrained(folder, state_dict=weights)
    (folder / "generation_config.json").unlink(missing_ok=True)
    copy_companions(adapter.base, folder)
    _overwrite_with_adapter_companions(adapter, folder)


def _merge(adapter: Adapter) -> Any:
    """Return the merged model. Its head stays tied to its embedding only if the two are still equal."""
    adapted = load_adapted(adapter)
    _untie_adapted_weights(adapted)
    was_tied = getattr(adapted.get_base_model().config, "tie_word_embeddings", False)
    try:
        merged = adapted.merge_and_unload()
    except Exception as error:
        raise GateError(f"PEFT cannot merge {adapter.name}: {summarise(error)}\n{MERGEABLE_ADVICE}") from None
    head = merged.get_output_embeddings() if was_tied else None
    if head is None:
        return merged
    embedding = merged.get_input_embeddings()
    if torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight
        merged.config.tie_word_embeddings = True
    return merged


def _untie_adapted_weights(adapted: Any) -> None:
    """Give each adapted layer a weight of its own. Merged into a tied head, an adapter would change the embedding."""
    uses = Counter(weight.data_ptr() for _, weight in adapted.named_parameters(remove_duplicate=False))
    for module in adapted.modules():
        if not isinstance(module, BaseTunerLayer):
            continue
        layer = module.get_base_layer()
        weight = getattr(layer, "weight", None)
        if torch.is_tensor(weight) and uses[weight.data_ptr()] > 1:
            layer.weight = torch.nn.Parameter(weight.clone())


def _known_weights(model: Any, adapter: Adapter) -> dict[str, torch.Tensor]:
    """Return the state dict without the tensors that neither side holds, and raise if one is known only in part.

    A module that is absent altogether, such as a pooler, is an error only if the task reads it.
    """
    known = {}
    for name, weight in model.state_dict().items():
        unknown = weight.isnan()
        if not unknown.any():
            known[name] = weight
        elif not unknown.all():
            raise GateError(
                f"Neither {adapter.name} nor its base has all of {name}, so part of it would be random. If tokens were "
                "added, save the adapter with save_embedding_layers=True."
            )
    return known


def _overwrite_with_adapter_companions(adapter: Adapter, folder: Path) -> None:
    """Replace the base's tokenizer and settings in `folder` with those that lie beside the adapter."""
    own_files = companion_files(replace(adapter.base, folder=adapter.folder))
    has_vocabulary = any(name in TOKENIZER_FILES and name != "tokenizer_config.json" for name in own_files)
    if has_vocabulary:
        for name in _VOCABULARY_SET:
            (folder / name).unlink(missing_ok=True)
    # Either of the base's files would win over a template that is inside the adapter's tokenizer_config.json.
    if "chat_template" in (read_json(adapter.folder / "tokenizer_config.json") or {}):
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in own_files:
        if name != "config.json":
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(adapter.folder / name, folder / name)
