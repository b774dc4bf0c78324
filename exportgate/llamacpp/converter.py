"""Runs llama.cpp's own converter on a checkpoint, as `convert_hf_to_gguf.py` does. This runs in a worker.

These are added to it, and the checks hold each against the source:

- It knows a BPE tokenizer only by a hash, and refuses a new one. One that splits text as GPT-2's does is taken.
- It reads one end token from the tokenizer, and none from generation_config.json. Two more fit in other keys.
- It fails on GPT-2: on the causal masks in the released checkpoints, and on a config with no `n_ctx`.
- It fails on a Qwen3.5 that transformers has saved, without the layers that draft tokens. It then gets `--no-mtp`.
- It would run a checkpoint's own code without asking. It does so only under `trust_remote_code`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from safetensors import safe_open

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, summarise
from exportgate.llamacpp import installation
from exportgate.llamacpp.header import plain_number
from exportgate.llamacpp.quantiser import ALL_F32
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import read_json

# The engine ends a reply at the token in each of these keys.
END_TOKEN_KEYS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eom_token_id", "tokenizer.ggml.eot_token_id")
EMBEDDING = "token_embd.weight"
_MASKS_OF_GPT2 = (".attn.bias", ".attn.masked_bias")


class ConversionError(GateError):
    """llama.cpp's converter does not take a checkpoint."""


@dataclass(frozen=True)
class Conversion:
    """What the converter would write for a checkpoint, without its tokenizer."""

    metadata: Mapping[str, Any]
    # For each tensor in F32, a function that works it out.
    tensors: Mapping[str, Callable[[], Array]]


def convert(checkpoint: Checkpoint, output: Path, file_type: int, end_tokens: Sequence[int]) -> None:
    """Write the checkpoint as one file of F32, F16 or BF16. `end_tokens` are those of its generation settings."""
    with _converter(checkpoint, output, file_type, end_tokens) as converter:
        converter.write()


def convert_vocabulary(checkpoint: Checkpoint, output: Path) -> None:
    """Write a file with the checkpoint's metadata and tokenizer, and no tensors."""
    with _converter(checkpoint, output, ALL_F32, ()) as converter:
        converter.write_vocab()


def plan_conversion(checkpoint: Checkpoint) -> Conversion:
    """Return what converting the checkpoint would give. Nothing is written, and no tensor is worked out yet."""
    with _converter(checkpoint, Path("unwritten.gguf"), ALL_F32, ()) as converter:
        converter.prepare_tensors()
        converter.set_gguf_parameters()
    writer = converter.gguf_writer
    metadata = {key: _as_stored(value) for key, value in writer.kv_data[0].items()}
    infos = [(name, info) for part in writer.tensors for name, info in part.items()]
    tensors = {name: partial(_computed, info) for name, info in infos if info.dtype.name == "F32"}
    return Conversion(metadata, tensors)


def _as_stored(field: Any) -> Any:
    """Return a key's value as reading it back from a file would give it."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, float):
            return plain_number(np.float32(value))
        # Some are members of an enumeration.
        return value if isinstance(value, str | bool) else getattr(value, "value", value)

    return plain(field.value)


def _computed(info: Any) -> Array:
    """Return a planned tensor's values. The plan lets go of them, so that only one is in memory at a time."""
    from gguf import LazyNumpyTensor

    tensor, info.tensor = info.tensor, None
    return np.asarray(LazyNumpyTensor.to_eager(tensor), np.float32)


@contextmanager
def _converter(checkpoint: Checkpoint, output: Path, file_type: int, end_tokens: Sequence[int]) -> Iterator[Any]:
    """Yield the converter of the checkpoint's architecture. Whatever it raises becomes a ConversionError."""
    installation.make_converter_importable()
    import torch
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
    from gguf import LlamaFileType

    if checkpoint.state_dict or checkpoint.model_class:
        raise ConversionError("llama.cpp's converter reads only what save_pretrained writes. Save the model with that.")
    try:
        with torch.inference_mode(), _own_code_only_if(checkpoint.trust_remote_code):
            config = ModelBase.load_hparams(checkpoint.folder, is_mistral_format=False)
            theirs = get_model_class(get_model_architecture(config, ModelType.TEXT))
            yield _with_additions(theirs, checkpoint.folder, end_tokens)(
                checkpoint.folder,
                LlamaFileType(file_type),
                output,
                model_name=_model_name(checkpoint.folder),
                sentence_transformers_dense_modules=True,
            )
    except (Exception, SystemExit) as error:
        cure = "A newer one may take it: see `exportgate setup llama.cpp --checkout`."
        raise ConversionError(f"llama.cpp's converter fails ({summarise(error, 200)}). {cure}") from None


@contextmanager
def _own_code_only_if(trusted: bool) -> Iterator[None]:
    """Within the block, transformers runs a checkpoint's code only if it is `trusted`, whatever it is told."""
    import transformers

    def load(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return original(*arguments, **{**named, "trust_remote_code": trusted})

    with ExitStack() as patches:
        for loader in (transformers.AutoConfig, transformers.AutoTokenizer, transformers.AutoModel):
            patches.enter_context(mock.patch.object(loader, "from_pretrained", partial(load, loader.from_pretrained)))
        yield


def _model_name(folder: Path) -> str:
    """Return the name to put in the file. In the hub's cache, a folder is models--OWNER--NAME/snapshots/COMMIT."""
    if folder.parent.name == "snapshots":
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def _with_additions(theirs: Any, folder: Path, end_tokens: Sequence[int]) -> Any:
    """Return a subclass of one of the converter's classes, with our additions."""

    class Converter(theirs):  # type: ignore[misc]
        model_arch = theirs.model_arch
        if hasattr(theirs, "opt_num_mtp_layers"):
            no_mtp = not _has_draft_layers(folder)

        def set_gguf_parameters(self) -> None:
            if self.hparams.get("model_type") == "gpt2":
                self.hparams.setdefault("n_ctx", self.hparams["n_positions"])
            super().set_gguf_parameters()

        def modify_tensors(self, tensor: Any, name: str, layer: int | None) -> Any:
            if self.hparams.get("model_type") == "gpt2" and name.endswith(_MASKS_OF_GPT2):
                return ()
            return super().modify_tensors(tensor, name, layer)

        def get_vocab_base_pre(self, tokenizer: Any) -> Any:
            try:
                return super().get_vocab_base_pre(tokenizer)
            except NotImplementedError:
                if _splits_as_gpt2(self.dir_model):
                    return "gpt-2"
                raise

        def set_vocab(self) -> None:
            # For Gemma, it drops the rows of the embedding that have no token, and still lists a token for each.
            if embedding := self.gguf_writer.tensors[0].get(EMBEDDING):
                self.hparams["vocab_size"] = min(self.hparams.get("vocab_size", np.inf), embedding.shape[0])
            if _splits_as_gpt2(self.dir_model):
                self._set_byte_level_vocab()
            else:
                super().set_vocab()
            _add_end_tokens(self.gguf_writer, end_tokens)

        def _set_byte_level_vocab(self) -> None:
            """Write the tokenizer as what it is, even for an architecture that usually comes with another kind."""
            with suppress(Exception):
                super().set_vocab()
            metadata = self.gguf_writer.kv_data[0]
            if "tokenizer.ggml.merges" in metadata and metadata["tokenizer.ggml.model"].value == "gpt2":
                return
            for key in list(metadata):
                if key.startswith("tokenizer."):
                    del metadata[key]
            self._set_vocab_gpt2()
            if "type_vocab_size" in self.hparams:
                self.gguf_writer.add_token_type_count(self.hparams["type_vocab_size"])

    return Converter


def _has_draft_layers(folder: Path) -> bool:
    """Return whether a checkpoint has the layers for multi-token prediction, which transformers does not run."""
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            if any("mtp." in name for name in tensors.keys()):  # noqa: SIM118 (it is no dict)
                return True
    return False


def _splits_as_gpt2(folder: Path) -> bool:
    """Return whether a folder's tokenizer is BPE on bytes, with GPT-2's splitting of words and nothing before that."""
    tokenizer = read_json(folder / "tokenizer.json") or {}
    splitter = tokenizer.get("pre_tokenizer") or {}
    is_plain = splitter.get("type") == "ByteLevel" and splitter.get("use_regex", True)
    changes_text = tokenizer.get("normalizer") or splitter.get("add_prefix_space")
    return bool(is_plain and not changes_text and "merges" in tokenizer["model"])


def _add_end_tokens(writer: Any, end_tokens: Sequence[int]) -> None:
    """Put each end token that the file lacks into a key that is still free, as long as there is one."""
    metadata = writer.kv_data[0]
    written = [metadata[key].value for key in END_TOKEN_KEYS if key in metadata]
    lacking = [token for token in end_tokens if token not in written]
    free_keys = [key for key in END_TOKEN_KEYS if key not in metadata]
    for key, token in zip(free_keys, lacking, strict=False):
        writer.add_uint32(key, token)
