"""Loads the compiled bridge, through which llama.cpp's own C functions are found too."""

import ctypes
import os
import re
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from exportgate.llamacpp import installation

_FLOATS = POINTER(c_float)
# The types of each function's result and of its arguments. An array is passed as its address.
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    # bridge.cpp
    "bridge_start": (None, []),
    "bridge_take_errors": (c_char_p, []),
    "bridge_read_header": (c_void_p, [c_char_p]),
    "bridge_dequantise": (c_bool, [c_int, c_void_p, c_void_p, c_int64]),
    "bridge_load_model": (c_void_p, [c_char_p, c_bool]),
    "bridge_new_context": (c_void_p, [c_void_p, c_int, c_int, c_int, c_int, c_bool, c_bool, c_int, c_bool]),
    "bridge_decode": (c_int, [c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_void_p]),
    "bridge_layer_output": (c_size_t, [c_int, POINTER(_FLOATS)]),
    "bridge_tokenize": (c_int, [c_void_p, c_char_p, c_int, c_void_p, c_int]),
    "bridge_detokenize": (c_int, [c_void_p, c_void_p, c_int, c_char_p, c_int]),
    "bridge_quantise": (c_int, [c_char_p, c_char_p, c_int, c_int, c_int, c_void_p, c_void_p, c_void_p]),
    # llama.h
    "llama_model_free": (None, [c_void_p]),
    "llama_model_get_vocab": (c_void_p, [c_void_p]),
    "llama_model_n_embd_out": (c_int, [c_void_p]),
    "llama_model_n_cls_out": (c_int, [c_void_p]),
    "llama_model_n_layer": (c_int, [c_void_p]),
    "llama_model_n_params": (c_int64, [c_void_p]),
    "llama_set_n_threads": (None, [c_void_p, c_int, c_int]),
    "llama_vocab_n_tokens": (c_int, [c_void_p]),
    "llama_vocab_is_eog": (c_bool, [c_void_p, c_int]),
    "llama_free": (None, [c_void_p]),
    "llama_get_memory": (c_void_p, [c_void_p]),
    "llama_memory_clear": (None, [c_void_p, c_bool]),
    "llama_memory_seq_rm": (c_bool, [c_void_p, c_int, c_int, c_int]),
    "llama_memory_seq_cp": (None, [c_void_p, c_int, c_int, c_int, c_int]),
    "llama_get_logits_ith": (_FLOATS, [c_void_p, c_int]),
    "llama_get_embeddings_ith": (_FLOATS, [c_void_p, c_int]),
    "llama_get_embeddings_seq": (_FLOATS, [c_void_p, c_int]),
    # gguf.h
    "gguf_free": (None, [c_void_p]),
    "gguf_get_data_offset": (c_size_t, [c_void_p]),
    "gguf_get_alignment": (c_size_t, [c_void_p]),
    "gguf_get_n_kv": (c_int64, [c_void_p]),
    "gguf_get_key": (c_char_p, [c_void_p, c_int64]),
    "gguf_get_kv_type": (c_int, [c_void_p, c_int64]),
    "gguf_get_val_str": (c_char_p, [c_void_p, c_int64]),
    "gguf_get_val_data": (c_void_p, [c_void_p, c_int64]),
    "gguf_get_arr_type": (c_int, [c_void_p, c_int64]),
    "gguf_get_arr_n": (c_size_t, [c_void_p, c_int64]),
    "gguf_get_arr_str": (c_char_p, [c_void_p, c_int64, c_size_t]),
    "gguf_get_arr_data": (c_void_p, [c_void_p, c_int64]),
    "gguf_get_n_tensors": (c_int64, [c_void_p]),
    "gguf_get_tensor_name": (c_char_p, [c_void_p, c_int64]),
    "gguf_get_tensor_ne": (POINTER(c_int64), [c_void_p, c_int64]),
    "gguf_get_tensor_type": (c_int, [c_void_p, c_int64]),
    "gguf_get_tensor_offset": (c_size_t, [c_void_p, c_int64]),
    "gguf_get_tensor_size": (c_size_t, [c_void_p, c_int64]),
    "gguf_set_tensor_type": (None, [c_void_p, c_char_p, c_int]),
    "gguf_set_val_u32": (None, [c_void_p, c_char_p, c_int]),
    "gguf_get_meta_size": (c_size_t, [c_void_p]),
    "gguf_get_meta_data": (None, [c_void_p, c_void_p]),
    # ggml.h
    "ggml_type_name": (c_char_p, [c_int]),
    "ggml_blck_size": (c_int64, [c_int]),
    "ggml_type_size": (c_size_t, [c_int]),
    "ggml_quantize_chunk": (c_size_t, [c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p]),
}
# Each line of llama.cpp's log begins with the name of the function that wrote it.
_FUNCTION_NAME = re.compile(r"^\w+: ")


@cache
def library() -> ctypes.CDLL:
    """Return llama.cpp's functions. It raises a GateError if llama.cpp is not set up."""
    # On a failed assertion, ggml would otherwise start a debugger.
    os.environ["GGML_NO_BACKTRACE"] = "1"
    loaded = ctypes.CDLL(str(installation.bridge_file()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype = result
        function.argtypes = arguments
    loaded.bridge_start()
    return loaded


def last_error() -> str:
    """Return the first error that llama.cpp has logged since this was last called. Later ones only repeat it."""
    lines = library().bridge_take_errors().decode(errors="replace").splitlines()
    if not lines:
        return "it gives no reason"
    return _FUNCTION_NAME.sub("", lines[0]).strip().removeprefix("error loading model: ")
