"""llama.cpp, as `exportgate setup llama.cpp` installs it: its engine, its quantiser and its converter.

    installation.py   where it lies, and how to tell that it is missing
    building.py       fetches and compiles it
    bridge.cpp        the calls that pass structs, compiled against the installed release's own headers
    library.py        the signatures of those calls, and of the plain ones, for ctypes
    header.py         a GGUF file's metadata and tensors
    tensor_types.py   ggml's types, such as Q4_K: how to make them, read them, and how coarse they are
    engine.py         a loaded model, its tokenizer, and a context that runs it
    quantiser.py      what `llama-quantize` does
    writer.py         writes tensors that we have quantised ourselves
    converter.py      what `convert_hf_to_gguf.py` does

Only `converter.py` needs more than numpy.
"""
