"""Serving libraries, one file each."""

from exportgate.models.clients import onnxruntime_genai, openvino_genai, optimum, sentence_transformers

CLIENTS = {
    each.CLIENT.name: each.CLIENT for each in (onnxruntime_genai, openvino_genai, optimum, sentence_transformers)
}
