"""One file for each way to make an artifact. Each lists its `TARGETS`, and imports its libraries only to export.

- `checkpoints.py`: the weights alone, for PyTorch.
- `onnx.py`: the traced graphs, from which most other targets are made. `onnx_variants.py` has those with no cache.
- `onnx_fused.py`, `onnx_fp16.py`, `onnx_blockwise.py`, `onnx_dynamic.py`: those graphs fused, and in lower precisions.
- `genai.py`: the fused graphs, for onnxruntime-genai.
- `openvino.py`, `openvino_compressed.py`: OpenVINO IR, in fp32 and with compressed weights.
- `onnx_cuda.py`, `tensorrt.py`: the targets for a GPU.
- `gguf.py`: GGUF files, for llama.cpp.
- `optimum.py`, `transformers_exporters.py`: what the exporters of optimum and of transformers write.

A file whose name starts with an underscore is part of one of those, and lists no `TARGETS`: `_optimum_script.py` of
`optimum.py`, and `_qdq.py` and `_tensorrt_profile.py` of `tensorrt.py`.

An exporter is a function that takes a `Job` and writes graphs or weights into `job.folder`. Its *parent* is the target
whose files it starts from. `Target` and `Job` are in `make/target.py`, and docs/targets.md explains the options.
"""
