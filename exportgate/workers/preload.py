"""Imported once by the server that workers are forked from. That server never touches a model."""

import contextlib
import gc
import os
import threading
from importlib import import_module

from exportgate.workers import telemetry  # noqa: F401

_MODULES = (
    "pytest",
    "hypothesis.strategies",
    "torch",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "onnx",
    # It imports most of our own code that workers run.
    "exportgate.run.executor",
)

# Threads that spin while they wait make PyTorch several times slower on a shared machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Some imports ask whether there is a GPU. Asked through CUDA itself, that leaves it unusable after a fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
gc.disable()
for name in (*_MODULES, *os.environ.get("EXPORTGATE_PRELOAD", "").split()):
    # A library that is missing or broken is reported by the worker that needs it.
    with contextlib.suppress(Exception):
        import_module(name)
with contextlib.suppress(ImportError):
    # Its own lock is a named semaphore, which a worker that is killed would leave behind with a warning.
    import_module("tqdm").tqdm.set_lock(threading.RLock())
# Otherwise every worker's collector would walk, and so copy, all that has been imported.
gc.freeze()
gc.enable()
