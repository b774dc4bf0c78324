"""A base with its adapter on it, unmerged, by PEFT itself. This runs in a worker."""

import copy
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from exportgate.core.errors import GateError, summarise
from exportgate.sources.adapter_files import adapter_weights, name_the_base
from exportgate.sources.checkpoint import Adapter, Checkpoint
from exportgate.sources.pretrained import load_config, load_tokenizer, require_real_files, user_class

Shapes = Mapping[str, tuple[int, ...]]
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# No other size of a model is this, so the axes that count labels show.
_MARKED_LABELS = 7919
# With an embedding, PEFT saves these under a second name that it does not load.
_SAVED_TWICE = re.compile(r"\.modules_to_save\.|\.token_adapter\.trainable_tokens_delta")


def adapted(adapter: Adapter) -> Any:
    """A PeftModel in fp32. Weights that neither the base nor the adapter has are NaN, where they would be random."""
    # Some kinds of adapter draw numbers as they are set up.
    torch.manual_seed(0)
    shapes = _shapes(adapter.folder)
    try:
        settings = peft.PeftConfig.from_pretrained(str(adapter.folder))
    except Exception as error:
        cure = "Save it again, or upgrade peft."
        raise GateError(f"PEFT cannot read the config of {adapter.name}: {summarise(error)}. {cure}") from None
    model = _base_model(adapter, settings, shapes)
    _add_tokens(model, adapter, settings, shapes)
    try:
        wrapped, misfit = _put_on(model, adapter.folder, settings)
    except Exception as error:
        misfit = summarise(error)
    if misfit:
        trained = settings.base_model_name_or_path
        raise GateError(
            f"The adapter {adapter.name} does not fit the base {adapter.base_name}: {misfit}\n"
            f"It needs the base that it was trained on{f', which it calls {trained}' if trained else ''}. "
            + name_the_base(adapter.name)
        )
    return wrapped.eval()


def _put_on(model: Any, folder: Path, settings: Any) -> tuple[Any, str | None]:
    """With a tensor that is left over or lacking. PEFT would only warn of it, and tells only on a second loading."""
    options: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
    options["key_mapping"] = getattr(model, "_checkpoint_conversion_mapping", {})
    wrapped = peft.PeftModel.from_pretrained(model, str(folder), config=settings, **options)
    report = wrapped.load_adapter(str(folder), "default", **options)
    misfits = [f"its {key} has no place there" for key in report.unexpected_keys if not _SAVED_TWICE.search(key)]
    return wrapped, next(iter([*misfits, *(f"it lacks {key}" for key in report.missing_keys)]), None)


def unmerged_like(merged: Any, adapter: Adapter) -> Any:
    """The model of `merged`'s class within the adapted one. Of `merged`, only what holds no weight stays."""
    merged.to("meta")
    trained = adapted(adapter).get_base_model()
    if (found := next((each for each in trained.modules() if type(each) is type(merged)), None)) is not None:
        return found
    for name, _ in merged.named_children():
        setattr(merged, name, getattr(trained, name, None) or getattr(merged, name))
    if any(weight.is_meta for weight in merged.parameters()):
        raise GateError(
            f"The adapter was trained in {type(trained).__name__}, and this task needs {type(merged).__name__}. "
            "Remove `task`, or name the one that it was trained for."
        )
    return merged


def _shapes(folder: Path) -> Shapes:
    """Of the adapter's tensors, by their names in the model."""
    require_real_files(folder)
    try:
        tensors = peft.load_peft_weights(str(folder), device="cpu")
        broken = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    except Exception as error:
        file = adapter_weights(folder)
        raise GateError(f"Cannot load {file}: {summarise(error)}\nCheck that it is a whole file of tensors.") from None
    if broken or not tensors:
        cause = f"has NaN or infinity in {broken[0]}" if broken else "holds no tensors"
        raise GateError(f"{adapter_weights(folder)} {cause}. Give a checkpoint from a training run that went well.")
    return {name.removeprefix("base_model.model."): tuple(tensor.shape) for name, tensor in tensors.items()}


def _base_model(adapter: Adapter, settings: Any, shapes: Shapes) -> Any:
    base, config = adapter.base, load_config(adapter.base)
    if (adapter.folder / "config.json").is_file():
        # Such as its labels. Sizes are the base's until its weights are loaded.
        own = load_config(replace(base, folder=adapter.folder))
        if own.model_type == config.model_type:
            if hasattr(text := config.get_text_config(), "vocab_size"):
                own.get_text_config().vocab_size = text.vocab_size
            config = own
    skeletons = list(_skeletons(base, config, settings))
    if not skeletons:
        raise GateError(f"transformers has no model of {adapter.base_name} for {adapter.name}. Check the base.")
    skeleton = max(skeletons, key=lambda each: _fit(each, shapes))
    marked = [(name, weight.shape[0]) for name, weight in skeleton.named_parameters() if name in shapes]
    if counts := [shapes[name][0] for name, size in marked if size == _MARKED_LABELS]:
        config.num_labels = counts[0]
        # A causal model classifies at the last token that is not padding, and training scripts set that in memory.
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = getattr(_tokenizer(adapter), "pad_token_id", None)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "ignore_mismatched_sizes": True}
    require_real_files(base.folder)
    with _without_adapter(base.folder) as folder:
        try:
            model, report = type(skeleton).from_pretrained(folder, config=config, output_loading_info=True, **options)
        except Exception as error:
            raise GateError(f"Cannot load the base {adapter.base_name}: {summarise(error)}") from None
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    for weight in (weight for name, weight in model.named_parameters() if name in absent):
        weight.data.fill_(torch.nan)
    return model


def _skeletons(base: Checkpoint, config: Any, settings: Any) -> Iterator[Any]:
    """With no weights, each model that the adapter may have been trained in, the likeliest first."""
    trained = (settings.auto_mapping or {}).get("base_model_class"), _AUTO_CLASSES.get(settings.task_type)
    names = (*trained, *(config.architectures or ()), *(getattr(config, "auto_map", None) or ()), "AutoModel")
    known = [getattr(transformers, name, None) for name in dict.fromkeys(names) if name]
    for loader in [user_class(base.model_class)] if base.model_class else filter(None, known):
        # A class that does not suit this config is merely no candidate.
        with suppress(Exception):
            (marked := copy.deepcopy(config)).num_labels = _MARKED_LABELS
            with torch.device("meta"):
                auto = hasattr(loader, "from_config")
                model = loader.from_config(marked, trust_remote_code=base.trust_remote_code) if auto else loader(marked)
            yield model


def _fit(model: Any, shapes: Shapes) -> int:
    """How far the adapter's names lead into a model."""
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    return sum(name[:end] in modules for name in shapes for end, letter in enumerate(name) if letter == ".")


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would put on the adapter that it finds beside a model."""
    if not any(folder.glob("adapter_*")):
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for file in (file for file in folder.iterdir() if not file.name.startswith("adapter_")):
            Path(view, file.name).symlink_to(file.absolute())
        yield Path(view)


def _tokenizer(adapter: Adapter) -> Any:
    own, inherited = (
        load_tokenizer(at, adapter.base.trust_remote_code) for at in (adapter.folder, adapter.base.folder)
    )
    return inherited if own is None else own


def _add_tokens(model: Any, adapter: Adapter, settings: Any, shapes: Shapes) -> None:
    """The embedding gets as many rows as the adapter was trained with."""
    table = None
    with suppress(NotImplementedError):
        table = model.get_input_embeddings()
    if not isinstance(table, torch.nn.Embedding):
        return
    tables, rows = (table, model.get_output_embeddings()), table.num_embeddings
    owners = [name for name, module in model.named_modules(remove_duplicate=False) if module in tables]
    parts = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    saved = [shapes[name] for owner in owners for part in parts if (name := f"{owner}.{part}") in shapes]
    trained = getattr(settings, "trainable_token_indices", None) or getattr(settings, "token_indices", None) or []
    ids = [id for each in trained.values() for id in each] if isinstance(trained, dict) else trained
    wanted = saved[0][0] if saved else max([rows, *(id + 1 for id in ids)])
    inherited = load_tokenizer(adapter.base.folder, adapter.base.trust_remote_code)
    if (tokens := len(_tokenizer(adapter) or ())) > max(wanted, len(inherited or ())):
        raise GateError(
            f"The tokenizer of {adapter.name} has {tokens:,} tokens, and the embedding {wanted:,} rows, so the added "
            "ones would be random. Save the adapter with save_embedding_layers=True, or check the base."
        )
    if wanted != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)
        for each in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            each.weight.data[rows:] = torch.nan
