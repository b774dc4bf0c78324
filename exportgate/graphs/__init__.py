"""Reading and editing graph files, without running them.

- `signature.py` holds what can be known of a graph in any format, and `ports.py` the names of a cache's ports.
- `onnx_reader.py` reads that from an ONNX file, and `onnx_weights.py` its weights.
- `size_thresholds.py` finds the batch sizes and lengths that a graph treats specially. It follows the values of
  `size_values.py` through a `dataflow.py`, which `onnx_dataflow.py` and `openvino_dataflow.py` read from files.
- `editing.py` has the small steps that edits of ONNX graphs share. `last_position.py` is one edit, with its undoing.
- `module_outputs.py` records where each PyTorch module's output is in a graph, for a diagnosis.
"""
