"""Loads a base model with its adapter on it, unmerged, through PEFT. This runs in a worker."""

import copy
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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

# The shape of each of an adapter's tensors, by the name that it has in the base model.
_Shapes = Mapping[str, tuple[int, ...]]
# The auto class for each of PEFT's task types.
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# A number of labels that no other size of a model equals, so that the axes which count labels can be found.
_MARKER_LABEL_COUNT = 7919
# With an embedding, PEFT saves these under a second name that it does not load.
_SAVED_TWICE = re.compile(r"\.modules_to_save\.|\.token_adapter\.trainable_tokens_delta")


class _MisfitError(Exception):
    """The adapter's tensors do not suit the base. The message says how, as a clause."""


def load_adapted(adapter: Adapter) -> Any:
    """Return the base with the adapter on it, as a PeftModel in fp32.

    Weights that neither the base nor the adapter holds are NaN, where transformers would leave them random.
    """
    # Some kinds of adapter draw numbers as they are set up.
    torch.manual_seed(0)
    shapes = _tensor_shapes(adapter.folder)
    try:
        peft_config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    except Exception as error:
        cure = "Save it again, or upgrade peft."
        raise GateError(f"PEFT cannot read the config of {adapter.name}: {summarise(error)}. {cure}") from None
    model = _load_base(adapter, peft_config, shapes)
    _resize_embedding(model, adapter, peft_config, shapes)
    try:
        adapted = _apply_adapter(model, adapter.folder, peft_config)
    except _MisfitError as misfit:
        trained_on = peft_config.base_model_name_or_path
        its_name = f", which it calls {trained_on}" if trained_on else ""
        raise GateError(
            f"The adapter {adapter.name} does not fit the base {adapter.base_name}: {misfit}\n"
            f"It needs the base that it was trained on{its_name}. {name_the_base(adapter.name)}"
        ) from None
    return adapted.eval()


def unmerged_like(merged: Any, adapter: Adapter) -> Any:
    """Return a model of `merged`'s class that runs the base with the adapter unmerged. `merged` loses its weights."""
    merged.to("meta")
    trained = load_adapted(adapter).get_base_model()
    for module in trained.modules():
        if type(module) is type(merged):
            return module
    # The adapter was trained in another class, whose parts may still be all that this one needs.
    for name, own_child in merged.named_children():
        setattr(merged, name, getattr(trained, name, None) or own_child)
    if any(weight.is_meta for weight in merged.parameters()):
        raise GateError(
            f"The adapter was trained in {type(trained).__name__}, and this task needs {type(merged).__name__}. "
            "Remove `task`, or name the one that it was trained for."
        )
    return merged


def _apply_adapter(model: Any, folder: Path, peft_config: Any) -> Any:
    """Return the PeftModel, and raise `_MisfitError` if a tensor is left over, lacking or of another shape."""
    options: dict[str, Any] = {
        "torch_device": "cpu",
        "strict_adapter_check": "ignore",
        "key_mapping": getattr(model, "_checkpoint_conversion_mapping", {}),
    }
    try:
        adapted = peft.PeftModel.from_pretrained(model, str(folder), config=peft_config, **options)
        # `from_pretrained` only warns of tensors that do not fit. Loading them a second time lists them.
        report = adapted.load_adapter(str(folder), "default", **options)
    except Exception as error:
        raise _MisfitError(summarise(error)) from None
    for key in report.unexpected_keys:
        if not _SAVED_TWICE.search(key):
            raise _MisfitError(f"its {key} has no place there")
    if report.missing_keys:
        raise _MisfitError(f"it lacks {report.missing_keys[0]}")
    return adapted


def _tensor_shapes(folder: Path) -> _Shapes:
    """Return the shapes of the adapter's tensors, and raise unless it has some and all are finite."""
    require_real_files(folder)
    try:
        tensors = peft.load_peft_weights(str(folder), device="cpu")
        not_finite = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    except Exception as error:
        file = adapter_weights(folder)
        raise GateError(f"Cannot load {file}: {summarise(error)}\nCheck that it is a whole file of tensors.") from None
    if not_finite or not tensors:
        cause = f"has NaN or infinity in {not_finite[0]}" if not_finite else "holds no tensors"
        raise GateError(f"{adapter_weights(folder)} {cause}. Give a checkpoint from a training run that went well.")
    return {name.removeprefix("base_model.model."): tuple(tensor.shape) for name, tensor in tensors.items()}


def _load_base(adapter: Adapter, peft_config: Any, shapes: _Shapes) -> Any:
    """Return the base, in the class that the adapter was trained in and with the adapter's number of labels."""
    config = _base_config(adapter)
    candidates = _empty_models(adapter.base, config, peft_config)
    if not candidates:
        raise GateError(f"transformers has no model of {adapter.base_name} for {adapter.name}. Check the base.")
    empty_model = max(candidates, key=lambda candidate: _count_known_prefixes(candidate, shapes))

    label_count = _trained_label_count(empty_model, shapes)
    if label_count is not None:
        config.num_labels = label_count
        # A causal model classifies at the last token that is not padding, and training scripts set that in memory.
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = getattr(_adapter_tokenizer(adapter), "pad_token_id", None)

    require_real_files(adapter.base.folder)
    with _without_adapter_files(adapter.base.folder) as folder:
        try:
            model, report = type(empty_model).from_pretrained(
                folder,
                config=config,
                output_loading_info=True,
                dtype=torch.float32,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,
            )
        except Exception as error:
            raise GateError(f"Cannot load the base {adapter.base_name}: {summarise(error)}") from None

    not_loaded = set(report["missing_keys"])
    not_loaded.update(entry[0] for entry in report["mismatched_keys"])
    for name, weight in model.named_parameters():
        if name in not_loaded:
            weight.data.fill_(torch.nan)
    return model


def _base_config(adapter: Adapter) -> Any:
    """Return the config.json beside the adapter, which may name its labels, or else the base's."""
    base_config = load_config(adapter.base)
    if not (adapter.folder / "config.json").is_file():
        return base_config
    own_config = load_config(replace(adapter.base, folder=adapter.folder))
    if own_config.model_type != base_config.model_type:
        return base_config
    # The embedding keeps the base's size until the base's weights are loaded.
    text_config = base_config.get_text_config()
    if hasattr(text_config, "vocab_size"):
        own_config.get_text_config().vocab_size = text_config.vocab_size
    return own_config


def _candidate_classes(base: Checkpoint, config: Any, peft_config: Any) -> list[Any]:
    """Return the classes that the adapter may have been trained in, the likeliest first."""
    if base.model_class:
        return [user_class(base.model_class)]
    names = [
        (peft_config.auto_mapping or {}).get("base_model_class"),
        _AUTO_CLASSES.get(peft_config.task_type),
        *(config.architectures or ()),
        *(getattr(config, "auto_map", None) or ()),
        "AutoModel",
    ]
    classes = [getattr(transformers, name, None) for name in dict.fromkeys(names) if name]
    return [each for each in classes if each is not None]


def _empty_models(base: Checkpoint, config: Any, peft_config: Any) -> list[Any]:
    """Return a model of each candidate class, with no weights and with `_MARKER_LABEL_COUNT` labels."""
    models = []
    for model_class in _candidate_classes(base, config, peft_config):
        try:
            marked_config = copy.deepcopy(config)
            marked_config.num_labels = _MARKER_LABEL_COUNT
            with torch.device("meta"):
                if hasattr(model_class, "from_config"):
                    models.append(model_class.from_config(marked_config, trust_remote_code=base.trust_remote_code))
                else:
                    models.append(model_class(marked_config))
        except Exception:
            # A class that does not suit this config is merely no candidate.
            continue
    return models


def _count_known_prefixes(model: Any, shapes: _Shapes) -> int:
    """Return how many dotted prefixes of the adapter's tensor names are modules of the model.

    The class that the adapter was trained in has the most.
    """
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    count = 0
    for name in shapes:
        parts = name.split(".")
        for length in range(1, len(parts)):
            if ".".join(parts[:length]) in modules:
                count += 1
    return count


def _trained_label_count(empty_model: Any, shapes: _Shapes) -> int | None:
    """Return how many labels the adapter's classification head has, or None if it has no such head."""
    for name, weight in empty_model.named_parameters():
        if name in shapes and weight.shape[0] == _MARKER_LABEL_COUNT:
            return shapes[name][0]
    return None


@contextmanager
def _without_adapter_files(folder: Path) -> Iterator[Path]:
    """Yield a view of the folder that hides any adapter, since transformers applies one that lies beside a model."""
    if not any(folder.glob("adapter_*")):
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(view, file.name).symlink_to(file.absolute())
        yield Path(view)


def _adapter_tokenizer(adapter: Adapter) -> Any:
    """Return the tokenizer beside the adapter, or else the base's, or else None."""
    own = load_tokenizer(adapter.folder, adapter.base.trust_remote_code)
    inherited = load_tokenizer(adapter.base.folder, adapter.base.trust_remote_code)
    return inherited if own is None else own


def _resize_embedding(model: Any, adapter: Adapter, peft_config: Any, shapes: _Shapes) -> None:
    """Give the embedding as many rows as the adapter was trained with. New rows are NaN until the adapter is on."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return
    if not isinstance(embedding, torch.nn.Embedding):
        return
    base_rows = embedding.num_embeddings
    trained_rows = _saved_embedding_rows(model, shapes)
    if trained_rows is None:
        trained_rows = max([base_rows, *(token_id + 1 for token_id in _trained_token_ids(peft_config))])

    base_tokenizer = load_tokenizer(adapter.base.folder, adapter.base.trust_remote_code)
    token_count = len(_adapter_tokenizer(adapter) or ())
    if token_count > max(trained_rows, len(base_tokenizer or ())):
        raise GateError(
            f"The tokenizer of {adapter.name} has {token_count:,} tokens, and the embedding {trained_rows:,} rows, "
            "so the added ones would be random. Save the adapter with save_embedding_layers=True, or check the base."
        )
    if trained_rows == base_rows:
        return
    model.resize_token_embeddings(trained_rows, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        if table:
            table.weight.data[base_rows:] = torch.nan


def _saved_embedding_rows(model: Any, shapes: _Shapes) -> int | None:
    """Return the rows of the embedding or the head that the adapter saved whole, or None if it saved neither."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for module_name, module in model.named_modules(remove_duplicate=False):
        if module not in tables:
            continue
        for ending in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
            name = f"{module_name}.{ending}"
            if name in shapes:
                return shapes[name][0]
    return None


def _trained_token_ids(peft_config: Any) -> list[int]:
    """Return the ids of the tokens whose embedding rows the adapter trains one by one."""
    ids = getattr(peft_config, "trainable_token_indices", None) or getattr(peft_config, "token_indices", None) or []
    if isinstance(ids, dict):
        return [token_id for ids_of_layer in ids.values() for token_id in ids_of_layer]
    return list(ids)
