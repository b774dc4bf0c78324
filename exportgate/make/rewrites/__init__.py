"""Edits to a traced graph: fusions, lower precisions, and the layouts that runtimes prefer.

A rewrite edits an `onnx_ir.Model` or an `openvino.Model` in place, apart from `merged_decoder.py` and
`openvino_experts.py`, which start from files. The exporters choose which rewrites to apply.

Most ONNX rewrites use three helpers from `graphs/editing.py`. `append` adds a node and returns its output, `take_over`
gives a new value the name and the readers of an old one, and `tidy` sorts the nodes and drops the unused ones.

For every ONNX rewrite:
- `saving.py` loads and writes graphs, and `nodes.py` has small helpers for reading and adding nodes.

Lowering the placeholders that a trace holds:
- `scans.py`: recurrences. `grouped_products.py`: the products of a mixture of experts.

Fusing:
- `fusing.py`: RMS norms, RoPE and attention as opset 23's operators. `patterns.py` recognises them.
  It also has `scans.py` fuse recurrences and their convolutions.
- `in_place.py` and `residual_norms.py`: those operators as ONNX Runtime's own, for onnxruntime-genai.
- `fused_experts.py`: experts as MoE and QMoE. `swiglu.py` recognises their activation.

Lower precisions:
- `fp16.py`: mixed precision.
- `packing.py`: matrices rounded to integers. `blockwise.py` puts those into ONNX, `openvino_packing.py` into OpenVINO.

Other layouts:
- `logprobs.py`: one more output. `merged_decoder.py`: the one decoder that optimum drives.
- `openvino_experts.py`: the conversion to OpenVINO. `openvino_ir.py`: attention and the cache as OpenVINO wants them.
"""
