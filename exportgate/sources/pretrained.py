"""Loads a checkpoint with transformers, and copies its companion files. This runs in a worker.

The companion files are all that a model needs beside its weights: its tokenizer, its processor and its settings.
"""

import inspect
import json
import pickle
import re
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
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
from exportgate.sources.quantised.declared import cannot_dequantise, declared
from exportgate.sources.streaming import weights_on_disk

# Only a quantiser writes these. transformers passes over them, and would take the values that they scale as they are.
QUANTISER_TENSOR = re.compile(r"weight_scale|_scale_inv$|\.(qscale_weight|qweight|qzeros|SCB|absmax|pre_quant_scale)$")
# A folder has a tokenizer if it has any of these.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer_config.json",
)
# Further files that some of transformers' tokenizers read.
_VOCABULARY_FILES = (
    "byte_maps.json",
    "dict.txt",
    "emoji.json",
    "entity_vocab.json",
    "target_vocab.json",
    "tekken.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "word_pronunciation.json",
    "word_shape.json",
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
# AutoModelForCausalLM takes only the language model out of these types' checkpoints, but does not know the prefixes
# that its weights have there. Each entry is a `key_mapping` for `from_pretrained`.
_LANGUAGE_MODEL_KEY_MAPPINGS = {
    "emu3": {r"^text_model\.lm_head\.": "lm_head.", r"^text_model\.(?:model\.)?": "model."},
}


def user_class(path: str) -> Any:
    """Import and return the class that `module:Class` names. The module may lie in the working folder."""
    module, name = path.split(":")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise GateError(f"Cannot import {path}: {error}. Install its package, or put it on PYTHONPATH.") from None


def class_digest(path: str) -> str:
    """Return a digest of a user's class: of its name, and of every module of its package that importing it loads."""
    package = user_class(path).__module__.split(".")[0]
    files = []
    for name, module in sorted(sys.modules.items()):
        if name.split(".")[0] == package and getattr(module, "__file__", None):
            files.append(Path(str(module.__file__)))
    return value_digest([path, code_digest(*files)])


def require_real_files(folder: Path) -> None:
    """Raise if any file of the checkpoint is a Git LFS pointer."""
    for name in files_in(folder):
        refuse_pointer(folder / name)


def load_config(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's config, and raise with advice if it is damaged or needs code that is not trusted."""
    folder = checkpoint.folder
    file = folder / "config.json"
    require_real_files(folder)
    if not file.is_file():
        raise GateError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")
    try:
        values = json.loads(file.read_bytes())
    except ValueError as error:
        raise GateError(f"{file} is not valid JSON: {error}. Save or download it again.") from None
    if not isinstance(values, dict):
        raise GateError(f"{file} is not a JSON object. Save or download it again.")
    is_known_type = values.get("model_type") in transformers.CONFIG_MAPPING
    if values.get("auto_map") and not is_known_type and not checkpoint.trust_remote_code:
        raise GateError(
            "This model runs code that comes with its checkpoint. "
            "If you trust that code, set trust_remote_code = true in the model's entry in models.toml."
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=checkpoint.trust_remote_code)


def load_model(
    checkpoint: Checkpoint, auto_class: str, unused: tuple[str, ...] = (), weights: Mapping[str, Any] | None = None
) -> Any:
    """Return the model in eager PyTorch and fp32, and raise if any of its weights would be random.

    `unused` holds the prefixes of modules that the task never runs. One that the checkpoint lacks is removed.
    `weights` take the place of those in the folder, whose config may then say that they were quantised.
    """
    if checkpoint.model_class:
        loader = user_class(checkpoint.model_class)
        is_transformers_model = inspect.isclass(loader) and issubclass(loader, transformers.PreTrainedModel)
        if not is_transformers_model:
            return loader.from_pretrained(str(checkpoint.folder)).float().eval()
        options = {}
    else:
        loader = getattr(transformers, auto_class)
        options = {"config": load_config(checkpoint), "trust_remote_code": checkpoint.trust_remote_code}
    require_real_files(checkpoint.folder)
    if weights is None:
        _require_not_quantised(checkpoint.folder)

    if checkpoint.state_dict:
        weights = torch.load(checkpoint.state_dict, weights_only=True)
    if weights is not None:
        if not checkpoint.model_class:
            # Only a model's own class, not an auto class, takes a state dict in place of a folder.
            with torch.device("meta"):
                loader = type(loader.from_config(**options))
        options = {"config": _without_quantization(load_config(checkpoint)), "state_dict": weights}
    if auto_class == "AutoModelForCausalLM" and not checkpoint.model_class:
        key_mapping = _LANGUAGE_MODEL_KEY_MAPPINGS.get(options["config"].model_type)
        if key_mapping:
            options["key_mapping"] = key_mapping

    model, report = _from_pretrained(loader, checkpoint, options)
    _require_no_quantiser_tensors(checkpoint, report["unexpected_keys"])
    _require_all_weights(checkpoint, report["missing_keys"], unused)
    if checkpoint.adapter and checkpoint.unmerged:
        from exportgate.sources.adapter_loading import unmerged_like

        model = unmerged_like(model, checkpoint.adapter)
    _remove_unloaded_modules(model, report["missing_keys"], unused)
    return model.eval()


def _from_pretrained(loader: Any, checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, Any]:
    """Return the model, and transformers' report of the weights that were missing or unexpected."""
    folder = None if "state_dict" in options else checkpoint.folder
    try:
        with weights_on_disk(checkpoint.spill, checkpoint.spill_all):
            model, report = loader.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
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
    return model, report


def _without_quantization(config: Any) -> Any:
    """Remove the quantization_config of a config and of its sub-models, and return the same config."""
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            _without_quantization(value)
    return config


def _require_not_quantised(folder: Path) -> None:
    """Raise if the folder is stored quantised. A source is dequantised before it gets here, so this is an export."""
    if declared(folder):
        raise GateError(
            f"{folder} has a quantization_config, and its target promises floats. Remove that key, or check the "
            "folder with --artifact."
        )


def _require_no_quantiser_tensors(checkpoint: Checkpoint, unexpected_keys: Collection[str]) -> None:
    stray = sorted(key for key in unexpected_keys if QUANTISER_TENSOR.search(key))
    if stray:
        cause = f"it has {stray[0]}, and no quantization_config to say what that means"
        raise cannot_dequantise(checkpoint.folder, cause)


def _require_all_weights(checkpoint: Checkpoint, missing_keys: Collection[str], unused: tuple[str, ...]) -> None:
    absent = sorted(key for key in missing_keys if not key.startswith(unused))
    if not absent:
        return
    if checkpoint.adapter:
        cure = "Train the adapter with it in modules_to_save."
    else:
        cure = "Save the whole model, head included."
    raise GateError(
        f"The checkpoint lacks {len(absent)} of the model's weights, such as {absent[0]}, which would be random. {cure}"
    )


def _remove_unloaded_modules(model: Any, missing_keys: Collection[str], unused: tuple[str, ...]) -> None:
    """Set to None each unused module that the checkpoint has no weights for."""
    for prefix in unused:
        if any(key.startswith(prefix) for key in missing_keys):
            parent, _, name = prefix.rstrip(".").rpartition(".")
            setattr(model.get_submodule(parent), name, None)


@cache
def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Return the folder's tokenizer, or None if it has none. Asked for one anyway, transformers makes an empty one."""
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def words(checkpoint: Checkpoint, ids: Sequence[int]) -> str:
    """Return the text of token ids without the special tokens, or the ids themselves if there is no tokenizer."""
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    if not tokenizer:
        return " ".join(map(str, ids))
    return str(tokenizer.decode(list(ids), skip_special_tokens=True))


def companion_files(checkpoint: Checkpoint) -> list[str]:
    """Return the names of the checkpoint's tokenizer and settings files, and of its sentence-transformers modules."""
    folder = checkpoint.folder
    names = [*TOKENIZER_FILES, *_SETTINGS_FILES, *_VOCABULARY_FILES]
    # Trainers leave JSON and text files behind, so of those kinds only the names above are taken.
    for name in files_in(folder, checkpoint.trust_remote_code):
        if "/" not in name and not name.endswith((".json", ".txt", ".jinja", *WEIGHT_SUFFIXES)):
            names.append(name)
    in_subfolders = [file.relative_to(folder).as_posix() for file in folder.glob("*/*")]
    names += needed_files(in_subfolders, code=False)
    return [name for name in names if (folder / name).is_file()]


def copy_companions(checkpoint: Checkpoint, folder: Path) -> None:
    """Put the tokenizer and settings beside an export, byte for byte, unless its exporter wrote its own."""
    for name in companion_files(checkpoint):
        if not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, folder / name)
    generation_file = folder / "generation_config.json"
    if generation_file.exists():
        return
    # transformers 5 saves config.json without the generation settings that older checkpoints keep there.
    legacy_settings = _generation_settings_in_config(checkpoint.folder)
    if legacy_settings != _generation_settings_in_config(folder):
        generation_file.write_text(json.dumps(legacy_settings, indent=2))


def _generation_settings_in_config(folder: Path) -> dict[str, Any]:
    names = {*vars(transformers.GenerationConfig()), "forced_decoder_ids"} - {"transformers_version"}
    config = model_config(folder) or {}
    return {name: value for name, value in config.items() if name in names and value is not None}
