"""Makes GGUF files: with llama.cpp's converter and quantiser, or with our own rounding into its types.

    converting.py       the checkpoint as a file of floats, from which the others are made
    source_matrices.py  which of the PyTorch model's matrices each of that file's is
    standard_types.py   llama.cpp's own types of file, such as Q4_K_M, with an importance matrix from our calibration

`gguf-auto` goes in this order, with the calibration and the search of `make/quantising/`:

    block_layouts.py    where each of ggml's types keeps its codes
    rounding.py         GPTQ on the scales that ggml's quantiser chooses
    calibrating.py      rounds every tensor in several types, and keeps the results in the store
    mixing.py           chooses a type for each tensor, and writes the file

`modelfile.py` writes what Ollama needs beside the file.
"""

# The name of the file in every target's folder.
FILE = "model.gguf"
