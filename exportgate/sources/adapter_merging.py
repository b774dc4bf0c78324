"""Writes the fp32 checkpoint that a base and its adapter make together. This runs in a worker."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from exportgate.core.errors import GateError, summarise
from exportgate.sources.adapter_files import MERGEABLE
from exportgate.sources.adapter_loading import adapted
from exportgate.sources.checkpoint import Adapter
from exportgate.sources.config_files import read_json
from exportgate.sources.free_space import require_disk
from exportgate.sources.pretrained import TOKENIZER_FILES, companion_files, copy_companions

_VOCABULARY = (*TOKENIZER_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json")


@torch.no_grad()
def write_merged(adapter: Adapter, folder: Path) -> None:
    model = _merged(adapter)
    weights = model.state_dict()
    # A module that is absent altogether, such as a pooler, is an error only if the task reads it.
    unknown = {name: weight.isnan() for name, weight in weights.items() if weight.isnan().any()}
    if partly := next((name for name, places in unknown.items() if not places.all()), None):
        raise GateError(
            f"Neither {adapter.name} nor its base has all of {partly}, so part of it would be random. If tokens were "
            "added, save the adapter with save_embedding_layers=True."
        )
    cure = "Free some space, as with `exportgate gc`, or choose another --store."
    require_disk(folder, sum(weight.nbytes for weight in model.parameters()), "The merged checkpoint", cure)
    # save_pretrained refuses sampling settings that it loaded without complaint. The source's file is copied instead.
    if model.can_generate():
        model.generation_config = type(model.generation_config)()
    model.save_pretrained(folder, state_dict={name: each for name, each in weights.items() if name not in unknown})
    (folder / "generation_config.json").unlink(missing_ok=True)
    _copy_companions(adapter, folder)


def _merged(adapter: Adapter) -> Any:
    model = adapted(adapter)
    # Merged into a weight that is tied, an adapter on the head would change the embedding too.
    uses = Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    for layer in (module.get_base_layer() for module in model.modules() if isinstance(module, BaseTunerLayer)):
        if torch.is_tensor(weight := getattr(layer, "weight", None)) and uses[weight.data_ptr()] > 1:
            layer.weight = torch.nn.Parameter(weight.clone())
    tied = getattr(model.get_base_model().config, "tie_word_embeddings", False)
    try:
        merged = model.merge_and_unload()
    except Exception as error:
        raise GateError(f"PEFT cannot merge {adapter.name}: {summarise(error)}\n{MERGEABLE}") from None
    head = merged.get_output_embeddings() if tied else None
    if head is not None and torch.equal(head.weight, (table := merged.get_input_embeddings()).weight):
        head.weight, merged.config.tie_word_embeddings = table.weight, True
    return merged


def _copy_companions(adapter: Adapter, folder: Path) -> None:
    """The adapter's own win. A vocabulary is taken whole from one or the other."""
    copy_companions(adapter.base, folder)
    own = companion_files(replace(adapter.base, folder=adapter.folder))
    for name in _VOCABULARY if {*own} & {*TOKENIZER_FILES} - {"tokenizer_config.json"} else ():
        (folder / name).unlink(missing_ok=True)
    # Either file would win over a template that is inside the adapter's tokenizer_config.json.
    if "chat_template" in (read_json(adapter.folder / "tokenizer_config.json") or {}):
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in (name for name in own if name != "config.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(adapter.folder / name, folder / name)
