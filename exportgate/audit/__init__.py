"""Holds an artifact's files against the checkpoint's, without running the artifact.

- `weights/` reads the matrices back from the artifact's graphs, and compares each row with the checkpoint's.
- `settings/` compares what the files beside the graphs do: the tokenizer, the processor and the configs.
"""
