"""Serving libraries, which are called clients. Each has a file with its `Server` and its `CLIENT`.

A Server runs in its library's own interpreter. So these files import only numpy, and that library where it is used.

    base.py               Client, Server and Serving, and what the servers share
    interpreters.py       which Python runs a client, and which releases that has
    like_transformers.py  the Server of anything with transformers' interface: optimum, and the reference
    llama_server.py, onnxruntime_genai.py, openvino_genai.py, optimum.py, sentence_transformers.py
    openvino_taps.py      records what OpenVINO GenAI feeds its graphs
"""

from exportgate.models.clients import llama_server, onnxruntime_genai, openvino_genai, optimum, sentence_transformers

_BUILT_IN = (
    llama_server.CLIENT,
    onnxruntime_genai.CLIENT,
    openvino_genai.CLIENT,
    optimum.CLIENT,
    sentence_transformers.CLIENT,
)
CLIENTS = {client.name: client for client in _BUILT_IN}
