"""What sentence-transformers does to a text before the model, and to its vector afterwards."""

from pathlib import Path

from exportgate.sources.config_files import longest_input, read_json
from exportgate.tasks.settings.comparison import Behaviour

_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")


def sentence_behaviour(folder: Path, source: Path) -> Behaviour | None:
    found, original = (_effective(each, source) for each in (folder, source))
    # Without modules.json, a folder is not one for sentence-transformers, and a file that it lacks is not lost.
    files = [name for name in _FILES if (folder / name).is_file() or (folder / "modules.json").is_file()]
    if not any((source / name).is_file() for name in (*_FILES, "modules.json")):
        return {name: value for file in files for name, value in found[file].items() if value != original[file][name]}
    values = {name: value if file in files else ... for file in _FILES for name, value in found[file].items()}
    return values if files else None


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
