"""A GGUF file in llama.cpp, behind the interface of a graph that keeps its cache inside.

runtime.py   reads a file's signature, and loads it
decoder.py   the session of a causal model
encoder.py   the session of an embedder, a reranker or a classifier
batches.py   turns padded rows into the engine's batches, which have no padding
"""
