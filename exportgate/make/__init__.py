"""Making exports: tracing, export patches, graph rewrites and quantising. Nothing that judges an export imports this.

- `target.py`: what a target is, and the `Job` that its exporter is given. The exporters themselves are in `exporters/`.
- `deriving.py`: helpers for an exporter that starts from another target's graphs.
- `tracing/`: from a checkpoint to ONNX graphs.
- `patches/`: replacements for model code that cannot be traced.
- `rewrites/`: edits to a traced graph, such as fusions and lower precisions.
- `quantising/`: calibration, and the choice of a format for each weight.
- `folders/`: the files beside the graphs that serving libraries need.
"""
