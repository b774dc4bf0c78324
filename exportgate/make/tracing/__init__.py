"""Traces a checkpoint into ONNX graphs with torch.export. This runs in a worker.

- `exporting.py` is the way in. It loads the model, and chooses between tracing it whole and sharing a graph.
- `stages.py` traces a pipeline's stages. Each is a `Traceable` (`traceable.py`), made by the file for its kind:
  `trace_encoder.py`, `trace_decoder.py`, `trace_encoder_decoder.py` and `trace_vision_language.py`.
  `cache_ports.py` has what the decoders share.
- `trace_module.py` traces a module of the user's own.
- `to_onnx.py` turns one `Traceable` into an ONNX graph.
- `shared_graphs.py` stores graphs with no weights for a whole architecture, and binds a checkpoint's weights to them.
  `stacks.py` finds the few layers that have to be traced for that, and `layer_repetition.py` copies them.

Code that no fixed graph can follow is first replaced by the export patches in `make/patches/`.

A *port* is an input or an output of a graph, and a *free* axis is a dynamic one. A stage's *role* is its name in the
pipeline: "model" for the last or only graph, and "encoder", "cross", "vision" or "embed" for those before it.
"""
