"""What sentence-transformers does to a text before the model, and to its vector afterwards."""

from pathlib import Path

from exportgate.audit.settings.behaviour import Behaviour
from exportgate.sources.config_files import longest_input, read_json

_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
_MODULES = "modules.json"


def sentence_behaviour(folder: Path, source: Path) -> Behaviour | None:
    found, original = (_effective(each, source) for each in (folder, source))
    files = [name for name in _FILES if (folder / name).is_file() or (folder / _MODULES).is_file()]
    if not any((source / name).is_file() for name in (*_FILES, _MODULES)):
        return {name: value for file in files for name, value in found[file].items() if value != original[file][name]}
    if not files:
        return None
    values = {name: value for file in _FILES for name, value in found[file].items()}
    if (source / _MODULES).is_file():
        # Without it, the library takes the mean of the states, whatever the other files say.
        values[f"having {_MODULES}"] = (folder / _MODULES).is_file()
    return values


def _effective(folder: Path, source: Path) -> dict[str, Behaviour]:
    module, model = (read_json(folder / name) or {} for name in _FILES)
    limits = longest_input(source), (read_json(folder / "tokenizer_config.json") or {}).get("model_max_length")
    prompts = {name: prompt for name, prompt in (model.get("prompts") or {}).items() if prompt}
    before = {
        "max_seq_length": module.get("max_seq_length") or min(filter(None, limits), default=None),
        "do_lower_case": bool(module.get("do_lower_case")),
    }
    around = {
        "prompts": prompts,
        "default_prompt_name": name if (name := model.get("default_prompt_name")) in prompts else None,
        "similarity_fn_name": model.get("similarity_fn_name") or "cosine",
        "truncate_dim": model.get("truncate_dim"),
    }
    return dict(zip(_FILES, (before, around), strict=True))
