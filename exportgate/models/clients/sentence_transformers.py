"""sentence-transformers, with `backend="onnx"` or `"openvino"`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exportgate.core.arrays import Array
from exportgate.core.engines import EXACT_IN_OPENVINO
from exportgate.models.base import Query
from exportgate.models.clients.base import Client, Server, Serving
from exportgate.timing.workload import Workload

CLASSES = {
    "feature-extraction": "SentenceTransformer",
    "text-classification": "CrossEncoder",
    "text-ranking": "CrossEncoder",
}
BACKENDS = {".onnx": "onnx", ".xml": "openvino"}


class SentenceTransformers(Server):
    rounds = True

    def __init__(self, serving: Serving) -> None:
        import sentence_transformers

        super().__init__(serving)
        self._embeds, backend = serving.task == "feature-extraction", BACKENDS[serving.graph.suffix]
        # Left alone, it would quietly make an export of its own if it did not find ours.
        given: dict[str, Any] = {"export": False, "file_name": serving.graph.relative_to(serving.folder).as_posix()}
        if backend == "openvino":
            given["ov_config"] = {
                "INFERENCE_NUM_THREADS": serving.threads,
                **(EXACT_IN_OPENVINO if serving.exact else {}),
            }
        else:
            import onnxruntime

            given["session_options"] = onnxruntime.SessionOptions()
            given["session_options"].intra_op_num_threads = serving.threads
        make = getattr(sentence_transformers, CLASSES[serving.task])
        self._model = make(str(serving.folder), backend=backend, device="cpu", model_kwargs=given)

    def tokens(self, query: Query) -> list[int]:
        return list(map(int, self._model.preprocess(_texts([query]), prompt="")["input_ids"][0]))

    def outputs(self, queries: Sequence[Query]) -> list[Mapping[str, Array]]:
        """A default prompt and a score's activation come from settings that test_tokenizer compares."""
        if self._embeds:
            return [{"sentence_embedding": row} for row in self._model.encode(_texts(queries), prompt="")]
        scores = self._model.predict(_texts(queries), activation_fn=lambda logits: logits, prompt="")
        return [{"logits": row} for row in scores.reshape(len(queries), -1)]

    def serve(self, workload: Workload) -> Iterator[str]:
        """It takes only text, so its tokenizer is timed too."""
        words = " the" * max(1, workload.prompt_tokens - (2 if self._embeds else 4))
        self.outputs([Query(words) if self._embeds else Query("the", words)] * workload.batch)
        yield "encode"


def _texts(queries: Sequence[Query]) -> list[Any]:
    return [(query.text, query.second) if query.second else query.text for query in queries]


CLIENT = Client(
    "sentence-transformers",
    SentenceTransformers,
    tuple(BACKENDS),
    tasks=tuple(CLASSES),
    timed=tuple(CLASSES),
    requires=("sentence-transformers", "optimum-onnx", "optimum-intel"),
    # Its release 6 needs transformers 5, and its ONNX backend needs transformers 4.
    packages=("sentence-transformers[onnx,openvino]>=5.7,<6", "optimum-intel<2"),
)
