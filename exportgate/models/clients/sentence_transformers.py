"""Serves an embedder or a reranker in sentence-transformers, with `backend="onnx"` or `"openvino"`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exportgate.core.arrays import Array
from exportgate.core.engines import EXACT_IN_OPENVINO
from exportgate.models.base import Query
from exportgate.models.clients.base import Client, Server, Serving
from exportgate.timing.workload import Workload

# The library's class for each task, and its backend for each suffix of a graph file.
CLASSES = {
    "feature-extraction": "SentenceTransformer",
    "text-classification": "CrossEncoder",
    "text-ranking": "CrossEncoder",
}
BACKENDS = {".onnx": "onnx", ".xml": "openvino"}
# The tokens of a timed prompt that are not its repeated word: [CLS] and [SEP], and in a pair a query and a [SEP] more.
_OTHER_TOKENS_IN_A_TEXT = 2
_OTHER_TOKENS_IN_A_PAIR = 4


class SentenceTransformers(Server):
    """A folder, loaded as a SentenceTransformer or a CrossEncoder."""

    rounds = True

    def __init__(self, serving: Serving) -> None:
        import sentence_transformers

        super().__init__(serving)
        self._is_embedder = serving.task == "feature-extraction"
        backend = BACKENDS[serving.graph.suffix]
        # Left alone, it would quietly make an export of its own if it did not find ours.
        arguments = {"export": False, "file_name": serving.graph.relative_to(serving.folder).as_posix()}
        arguments |= _openvino_arguments(serving) if backend == "openvino" else _onnx_arguments(serving)
        model_class = getattr(sentence_transformers, CLASSES[serving.task])
        self._model = model_class(str(serving.folder), backend=backend, device="cpu", model_kwargs=arguments)

    def tokens(self, query: Query) -> list[int]:
        """Return the ids of a text or a pair, with no prompt before it."""
        inputs = self._model.preprocess(_texts([query]), prompt="")
        return [int(token) for token in inputs["input_ids"][0]]

    def outputs(self, queries: Sequence[Query]) -> list[Mapping[str, Array]]:
        """Return each row's embedding, or its logits.

        It uses no default prompt and no activation. Those come from settings, which test_tokenizer compares.
        """
        if self._is_embedder:
            embeddings = self._model.encode(_texts(queries), prompt="")
            return [{"sentence_embedding": row} for row in embeddings]
        scores = self._model.predict(_texts(queries), activation_fn=lambda logits: logits, prompt="")
        return [{"logits": row} for row in scores.reshape(len(queries), -1)]

    def serve(self, workload: Workload) -> Iterator[str]:
        """Make one timed request. The library takes only text, so its tokenizer is timed too."""
        other_tokens = _OTHER_TOKENS_IN_A_TEXT if self._is_embedder else _OTHER_TOKENS_IN_A_PAIR
        words = " the" * max(1, workload.prompt_tokens - other_tokens)
        query = Query(words) if self._is_embedder else Query("the", words)
        self.outputs([query] * workload.batch)
        yield "encode"


def _openvino_arguments(serving: Serving) -> dict[str, Any]:
    config: dict[str, Any] = {"INFERENCE_NUM_THREADS": serving.threads}
    if serving.exact:
        config |= EXACT_IN_OPENVINO
    return {"ov_config": config}


def _onnx_arguments(serving: Serving) -> dict[str, Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = serving.threads
    return {"session_options": options}


def _texts(queries: Sequence[Query]) -> list[str | tuple[str, str]]:
    return [(query.text, query.second) if query.second else query.text for query in queries]


CLIENT = Client(
    name="sentence-transformers",
    server=SentenceTransformers,
    suffixes=tuple(BACKENDS),
    tasks=tuple(CLASSES),
    timed=tuple(CLASSES),
    requires=("sentence-transformers", "optimum-onnx", "optimum-intel"),
    # Its release 6 needs transformers 5, and its ONNX backend needs transformers 4.
    packages=("sentence-transformers[onnx,openvino]>=5.7,<6", "optimum-intel<2"),
)
