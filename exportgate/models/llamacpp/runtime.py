"""llama.cpp as a runtime: the signature that a GGUF file has for a task, and the session that runs it."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from exportgate.audit.settings import end_tokens
from exportgate.core import hardware
from exportgate.core.errors import GateError
from exportgate.core.libraries import LLAMA_CPP
from exportgate.core.limits import Limits
from exportgate.core.threads import threads
from exportgate.graphs.signature import Graph, Port, Weight, structure_digest
from exportgate.llamacpp import installation
from exportgate.llamacpp.converter import END_TOKEN_KEYS
from exportgate.llamacpp.engine import ContextOptions, EngineError, EngineModel, Pooling
from exportgate.llamacpp.header import SUFFIX, GgufFile, read_gguf
from exportgate.llamacpp.quantiser import ALL_F32, quantise
from exportgate.models.llamacpp.batches import layer_name
from exportgate.models.llamacpp.decoder import DecoderSession
from exportgate.models.llamacpp.encoder import EMBEDDING, SCORES, STATES, EncoderSession
from exportgate.runtimes.base import Loading, Runtime, Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import model_config
from exportgate.sources.free_space import require_disk
from exportgate.tasks import TEXT_GENERATION
from exportgate.tasks.heads.sentence_modules import SentenceModules

EMBEDDER = "feature-extraction"
RERANKER = "text-ranking"
GGUF_TASKS = (TEXT_GENERATION, EMBEDDER, RERANKER, "text-classification")

_ROWS = Port("int64", (None, None))
# The value in tokenizer.ggml.token_type of a token that is no text, such as <|im_end|>.
_CONTROL_TOKEN = 3
_BYTES_PER_F32 = 4
# These give their padding token no position, wherever it is, and llama.cpp does.
_SKIP_PADDING_IN_POSITIONS = ("roberta", "xlm-roberta", "camembert")


class LlamaCpp(Runtime):
    """Runs a GGUF file, or the first part of a split one, on the CPU."""

    suffix = SUFFIX
    requires = (LLAMA_CPP,)
    rounding_is_optional = True
    expands_weights = True
    has_half_gelu = True
    is_gguf = True
    rounds_by_default = True
    defaults_cure = "Serve it with `--flash-attn off --cache-type-k f32 --cache-type-v f32`."

    def obstacle(self) -> str | None:
        return installation.obstacle()

    def inspect(self, file: Path, loading: Loading) -> Graph:
        """Return the signature under which the task runs the file."""
        assert loading.source is not None
        if loading.task not in GGUF_TASKS:
            raise GateError(f"A GGUF file is checked only for {', '.join(GGUF_TASKS)}, not {loading.task}. Set `task`.")
        gguf = read_gguf(file)
        _require_model(gguf)
        weights = tuple(
            Weight(tensor.type.precision, math.prod(tensor.shape), experts="_exps" in tensor.name)
            for tensor in gguf.tensors.values()
            if tensor.is_matrix
        )
        graph = Graph(
            inputs={"input_ids": _ROWS, "attention_mask": _ROWS},
            outputs={},
            files=gguf.parts,
            weights=weights,
            stray_bytes=gguf.stray_bytes,
            # A file holds no operations, and so cannot treat any size specially.
            size_thresholds=(),
            structure=structure_digest([gguf.architecture], weights),
            layer_outputs=tuple(map(layer_name, range(gguf.metadata.get(f"{gguf.architecture}.block_count", 0)))),
        )
        if loading.task == TEXT_GENERATION:
            return _as_decoder(graph, gguf, loading.source)
        return _as_encoder(graph, gguf, loading.source, loading.task)

    def load(self, file: Path, loading: Loading) -> Session:
        """Return the file in the engine. If activations are not to be rounded, it is expanded to F32 first."""
        gguf = read_gguf(file)
        model = EngineModel(gguf.parts[0]) if loading.round_activations else _expanded(gguf)
        options = ContextOptions(_threads(), exact=not loading.defaults, keeps_layers=bool(loading.taps))
        if loading.task == TEXT_GENERATION:
            positions = gguf.tensors.get("position_embd.weight")
            return DecoderSession(model, options, learned_positions=positions.shape[0] if positions else None)
        normalises = False
        if loading.task == EMBEDDER and loading.source:
            normalises = any(kind == "Normalize" for _, kind in SentenceModules.read(loading.source.folder).later)
        return EncoderSession(model, options, normalises)


def _threads() -> int:
    return threads() or hardware.cores()


def _require_model(gguf: GgufFile) -> None:
    """Raise a GateError for a file that holds something else than a model, such as an adapter."""
    kind = gguf.metadata.get("general.type", "model")
    if gguf.architecture == "clip":
        kind = "mmproj"
    if kind != "model" or not gguf.tensors:
        what = f"its type is {kind}" if gguf.tensors else "it has no tensors"
        raise GateError(f"{gguf.parts[0].name} is no model: {what}. Name the file with the model's weights.")


def _expanded(gguf: GgufFile) -> EngineModel:
    """Load the file with its own values, but in F32. The engine then rounds nothing that it multiplies them by."""
    size = _BYTES_PER_F32 * sum(math.prod(tensor.shape) for tensor in gguf.tensors.values())
    # The engine maps the file, which therefore outlives its name.
    with tempfile.TemporaryDirectory() as scratch:
        require_disk(Path(scratch), size, "Expanding the file to F32", "Set TMPDIR to a folder with more room.")
        expanded = Path(scratch, "expanded.gguf")
        quantise(gguf.parts[0], expanded, ALL_F32, _threads(), imatrix={})
        return EngineModel(expanded)


def _as_decoder(graph: Graph, gguf: GgufFile, source: Checkpoint) -> Graph:
    """Return the graph with the ports, the limits and the end tokens of a causal model."""
    try:
        vocabulary = EngineModel(gguf.parts[0], only_vocabulary=True)
    except EngineError as error:
        raise GateError(f"{gguf.parts[0].name}: {error}. Convert it again, or set up a newer llama.cpp.") from None
    size = vocabulary.vocabulary_size
    is_trimmed = _lacks_only_unused_ids(size, source)
    return replace(
        graph,
        inputs={**graph.inputs, "position_ids": _ROWS, "beam_idx": Port("int64", (None,))},
        outputs={"logits": Port("float32", (None, None, None if is_trimmed else size))},
        stateful=True,
        limits=Limits(vocabulary=size if is_trimmed else None, unfed_ids=_media_tokens(source)),
        takes_gaps=False,
        stop_ids=_stop_ids(vocabulary, gguf, source),
    )


def _media_tokens(source: Checkpoint) -> tuple[int, ...]:
    """Return the ids that only hold a place for an image, a video or a recording. The engine never embeds those."""
    config = model_config(source.folder) or {}
    keys = [f"{medium}_token_{word}" for medium in ("image", "video", "audio") for word in ("id", "index")]
    return tuple(config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0)


def _lacks_only_unused_ids(size: int, source: Checkpoint) -> bool:
    """Return whether a vocabulary is the source's without the last rows of its embedding, which have no token."""
    if size >= (model_config(source.folder) or {}).get("vocab_size", 0):
        return False
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(source.folder, source.trust_remote_code)
    # Gemma 3's last token stands for an image, and a file of its text model may lack it.
    return tokenizer is not None and size >= tokenizer.vocab_size


def _stop_ids(vocabulary: EngineModel, gguf: GgufFile, source: Checkpoint) -> tuple[int, ...]:
    """Return the ids at which the engine ends a reply, without those that it may add to the source's.

    It adds tokens that it knows by name, such as <|endoftext|>, whatever the file says. Those, and any control token,
    are left to the comparison of the generation settings.
    """
    of_source = end_tokens(source.folder) or ()
    declared = [gguf.metadata.get(key) for key in END_TOKEN_KEYS]
    token_types = gguf.metadata.get("tokenizer.ggml.token_type")
    stop_ids = []
    for token in vocabulary.end_tokens():
        is_text = not token_types or token_types[token] != _CONTROL_TOKEN
        if token in of_source or (token in declared and is_text):
            stop_ids.append(token)
    return tuple(stop_ids)


def _as_encoder(graph: Graph, gguf: GgufFile, source: Checkpoint, task: str) -> Graph:
    """Return the graph with the outputs and the limits of a model that answers in one call."""
    vector_for_each_row = Port("float32", (None, None))
    outputs = {SCORES: vector_for_each_row}
    if task == EMBEDDER:
        outputs = {STATES: Port("float32", (None, None, gguf.metadata.get(f"{gguf.architecture}.embedding_length")))}
        pools = gguf.metadata.get(f"{gguf.architecture}.pooling_type", Pooling.NONE) not in (Pooling.NONE, Pooling.RANK)
        if pools and SentenceModules.read(source.folder).stated:
            outputs[EMBEDDING] = vector_for_each_row
    # The engine takes no token_type_ids. A reranker reads nothing but pairs, so there that is a fault and not a limit.
    # Its positions start at each text's first token, as the source's do only under padding on the right.
    limits = Limits(padding="right", pairs=task == RERANKER)
    config = model_config(source.folder) or {}
    if config.get("model_type") in _SKIP_PADDING_IN_POSITIONS:
        limits = replace(limits, unfed_ids=(config.get("pad_token_id", 1),))
    return replace(graph, outputs=outputs, limits=limits)
