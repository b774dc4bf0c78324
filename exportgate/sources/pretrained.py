"""Loading a checkpoint with transformers. This runs in a worker."""

import inspect
import json
import pickle
import re
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers

from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError, summarise
from exportgate.core.files import refuse_pointer
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, Checkpoint, files_in, needed_files
from exportgate.sources.config_files import model_config
from exportgate.sources.quantised.declared import declared, refusal
from exportgate.sources.streaming import weights_on_disk

# Only a quantiser writes these. transformers passes over them, and would take the values that they scale as they are.
QUANTISERS_TENSOR = re.compile(r"weight_scale|_scale_inv$|\.(qscale_weight|qweight|qzeros|SCB|absmax|pre_quant_scale)$")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer_config.json",
)
# What some of transformers' tokenizers read beside those.
_VOCABULARY_FILES = (
    *("byte_maps.json", "dict.txt", "emoji.json", "entity_vocab.json", "target_vocab.json", "tekken.json"),
    *("vocab-src.json", "vocab-tgt.json", "word_pronunciation.json", "word_shape.json"),
)
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.json",
    "chat_template.jinja",
    "normalizer.json",
    # With these, sentence-transformers pools an export's states as it pools the source's.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# transformers loads these types' language models from the whole checkpoint, but does not know their names in it.
_TEXT_WEIGHTS = {"emu3": {r"^text_model\.lm_head\.": "lm_head.", r"^text_model\.(?:model\.)?": "model."}}


def user_class(path: str) -> Any:
    module, name = path.split(":")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise GateError(f"Cannot import {path}: {error}. Install its package, or put it on PYTHONPATH.") from None


def class_digest(path: str) -> str:
    """A digest of the class's name and of every module of its package that importing it loads."""
    package = user_class(path).__module__.split(".")[0]
    modules = [module for name, module in sorted(sys.modules.items()) if name.split(".")[0] == package]
    files = [Path(str(module.__file__)) for module in modules if getattr(module, "__file__", None)]
    return value_digest([path, code_digest(*files)])


def load_config(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.folder
    require_real_files(folder)
    if not (folder / "config.json").is_file():
        raise GateError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")
    try:
        declared = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise GateError(f"{folder / 'config.json'} is not valid JSON: {error}. Save or download it again.") from None
    if not isinstance(declared, dict):
        raise GateError(f"{folder / 'config.json'} is not a JSON object. Save or download it again.")
    known = declared.get("model_type") in transformers.CONFIG_MAPPING
    if declared.get("auto_map") and not known and not checkpoint.trust_remote_code:
        raise GateError(
            "This model runs code that comes with its checkpoint. "
            "If you trust that code, set trust_remote_code = true in the model's entry in models.toml."
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=checkpoint.trust_remote_code)


def load_model(checkpoint: Checkpoint, auto_class: str, unused: tuple[str, ...] = ()) -> Any:
    """The model in eager PyTorch and fp32, with every weight from the checkpoint but `unused` modules, which may go."""
    if checkpoint.model_class:
        loader = user_class(checkpoint.model_class)
        if not (inspect.isclass(loader) and issubclass(loader, transformers.PreTrainedModel)):
            return loader.from_pretrained(str(checkpoint.folder)).float().eval()
        options = {}
    else:
        loader = getattr(transformers, auto_class)
        options = {"config": load_config(checkpoint), "trust_remote_code": checkpoint.trust_remote_code}
    require_real_files(checkpoint.folder)
    if declared(checkpoint.folder):
        raise GateError(
            f"{checkpoint.folder} has a quantization_config, and such weights can be a model's source but not an "
            "artifact. Give it as the source, or remove that key if the weights are floats."
        )
    place: Path | None = checkpoint.folder
    adapter = checkpoint.adapter
    if checkpoint.state_dict:
        # Only a model's own class, not an auto class, takes a state dict in place of a folder.
        config = load_config(checkpoint)
        with torch.device("meta"):
            loader = loader if checkpoint.model_class else type(loader.from_config(**options))
        place, options = None, {"config": config, "state_dict": torch.load(checkpoint.state_dict, weights_only=True)}
    if auto_class == "AutoModelForCausalLM" and not checkpoint.model_class:
        names = _TEXT_WEIGHTS.get(options["config"].model_type)
        options |= {"key_mapping": names} if names else {}
    try:
        with weights_on_disk(checkpoint.spill):
            model, report = loader.from_pretrained(
                place, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
            )
    except pickle.UnpicklingError:
        raise GateError(
            f"The weights in {checkpoint.folder} are a pickle that is damaged or holds more than tensors, so it is "
            "not opened. Save the model as safetensors."
        ) from None
    except Exception as error:
        raise GateError(
            f"Cannot load {checkpoint.folder}: {summarise(error)}\n"
            "Check that its weights are whole files, and that transformers is new enough."
        ) from None
    if stray := sorted(filter(QUANTISERS_TENSOR.search, report["unexpected_keys"])):
        raise refusal(checkpoint.folder, f"it has {stray[0]}, and no quantization_config to say what that means")
    if absent := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise GateError(
            f"The checkpoint lacks {len(absent)} of the model's weights, such as {absent[0]}, which would be random. "
            + ("Train the adapter with it in modules_to_save." if adapter else "Save the whole model, head included.")
        )
    if adapter and checkpoint.unmerged:
        from exportgate.sources.adapter_loading import unmerged_like

        model = unmerged_like(model, adapter)
    for module in (
        prefix.rstrip(".") for prefix in unused if any(key.startswith(prefix) for key in report["missing_keys"])
    ):
        parent, _, name = module.rpartition(".")
        setattr(model.get_submodule(parent), name, None)
    return model.eval()


def require_real_files(folder: Path) -> None:
    for name in files_in(folder):
        refuse_pointer(folder / name)


@cache
def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """None if the folder has no tokenizer. Asked for one anyway, transformers makes an empty one."""
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def words(checkpoint: Checkpoint, ids: Sequence[int]) -> str:
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    return str(tokenizer.decode(list(ids), skip_special_tokens=True)) if tokenizer else " ".join(map(str, ids))


def companion_files(checkpoint: Checkpoint) -> list[str]:
    """Its tokenizer, its settings, and the modules that sentence-transformers puts after it."""
    source = checkpoint.folder
    # Of the files that loading reads, those that are neither weights nor of a kind that trainers leave behind.
    others = (name for name in files_in(source, checkpoint.trust_remote_code) if "/" not in name)
    others = (name for name in others if not name.endswith((".json", ".txt", ".jinja", *WEIGHT_SUFFIXES)))
    names = [*TOKENIZER_FILES, *_SETTINGS_FILES, *_VOCABULARY_FILES, *others]
    inner = needed_files((file.relative_to(source).as_posix() for file in source.glob("*/*")), code=False)
    return [name for name in (*names, *inner) if (source / name).is_file()]


def copy_companions(checkpoint: Checkpoint, folder: Path) -> None:
    """Put the tokenizer and settings beside an export, byte for byte, unless its exporter wrote its own."""
    source = checkpoint.folder
    for name in (name for name in companion_files(checkpoint) if not (folder / name).exists()):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    # transformers 5 saves config.json without the generation settings that older checkpoints keep there.
    if not (folder / "generation_config.json").exists() and (kept := _generation(source)) != _generation(folder):
        (folder / "generation_config.json").write_text(json.dumps(kept, indent=2))


def _generation(folder: Path) -> dict[str, Any]:
    names = {*vars(transformers.GenerationConfig()), "forced_decoder_ids"} - {"transformers_version"}
    return {name: value for name, value in (model_config(folder) or {}).items() if name in names and value is not None}
