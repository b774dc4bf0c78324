"""Reads the matrices back from an artifact, and matches them by value to the checkpoint's. See docs/weights.md.

A *line* is a row (axis 0) or a column (axis 1), since an exporter may transpose a matrix. A *position* is a place
along a line. A *source* matrix is the checkpoint's, and a *stored* one the artifact's. A *step* is the distance from a
stored value to the next that its format could hold, and a *code* is the integer that stands for a quantised value. A
*fold* is a factor or a row that an exporter has multiplied or added into a matrix. A *stack* is a tensor of several
matrices, such as one for each expert, and a matrix's `layer` is its index in that stack, not a layer of the model.

Reading maps the files and loads no runtime:

- `reading.py`: the entry points, and the readers of safetensors files and state dicts.
- `onnx_matrices.py`: the reader of ONNX. It uses `onnx_files.py` to open a file, `onnx_scopes.py` to find constants,
  `onnx_quantised.py` for the operators that take integer weights, and `onnx_activations.py` for their rounding.
- `openvino_matrices.py`: the reader of OpenVINO IR.
- `gguf_matrices.py`: the reader of GGUF.
- `raw_tensor.py`, `scale_grid.py`, `matrix.py`: a tensor's bytes, its scales, and the matrix that they make together.

To read another format, write a function from its files to a `WeightInventory`, and add it to `read_artifact` and
`is_readable`. Another quantised ONNX operator starts with a line in `_WEIGHT_INPUTS`, in `onnx_quantised.py`.

Matching says which stored lines hold which source lines, and how far apart they are:

- `search.py`: the entry point. It chooses among candidates, which come from the next three files.
- `whole_copies.py`: finds the usual case cheaply, in which a stored matrix is made of whole source matrices.
- `line_hashes.py`: finds any other layout, such as split or permuted matrices, by hashing lines.
- `line_pairing.py`: the `LinePairing` type, how alike its two sides are, and the search for a permutation.
- `rounding_error.py`: measures a pairing in units of the artifact's rounding, and says which lines are wrong.
- `folds.py`: fits a scale or a norm that an exporter folded into a matrix.
- `expert_stacks.py`: holds each expert in a stack against the source expert of the same number.

These are built on that:

- `by_name.py`: audits quantised safetensors, whose tensors keep their names. `unpacked_matrix.py` gives their steps.
- `gguf_layout.py`: also holds a GGUF file's tensors, by name, against those that llama.cpp's converter makes.
- `weight_audit.py`: names the wrong rows, columns and experts.
- `confirming.py`: runs the model, to clear a matrix that only looks wrong.
- `coverage.py`: says whether the task needs the matrices that were not found.
- `adapter_share.py`: measures how much of an adapter's change the artifact holds.
- `exact_twin.py`: puts the artifact's dequantised weights into the PyTorch model.
"""
