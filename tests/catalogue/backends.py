"""Targets for the catalogue's conftest.py: faults that are not in a file, and copies that keep a target's recipe."""

import shutil
from dataclasses import replace

import numpy as np
from exportgate.exporters.onnx import ONNX

from exportgate import Option, Session
from exportgate.matrix.registry import known_targets
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.runtimes.openvino import OpenVino, OpenVinoSession
from tests.catalogue import (  # noqa: F401
    encoder_faults,
    faults,
    gguf_faults,
    head_faults,
    port_faults,
    serving_faults,
    setting_faults,
    size_faults,
    state_faults,
    unsampled_faults,
    vision_faults,
)
from tests.catalogue.registry import FAULTS, Fault


def plant(job):
    """Stands in for an exporter that has a bug."""
    fault = next(fault for fault in FAULTS if fault.name == job.options["fault"])
    scratch = job.folder / "planted"
    fault.plant(job.made_from, scratch)
    shutil.copytree(scratch, job.folder, dirs_exist_ok=True)
    shutil.rmtree(scratch)


class _ReusedBuffers(Session):
    def __init__(self, session):
        self._session, self._buffers = session, {}

    def run(self, feeds):
        outputs = dict(self._session.run(feeds))
        buffer = self._buffers.setdefault(outputs["logits"].shape, np.empty_like(outputs["logits"]))
        buffer[...] = outputs["logits"]
        return outputs | {"logits": buffer}


class ReusesBuffers(OnnxRuntime):
    def load(self, file, loading):
        return _ReusedBuffers(super().load(file, loading))


class _Approximate(Session):
    def __init__(self, session):
        self._session = session

    def run(self, feeds):
        outputs = dict(self._session.run(feeds))
        return outputs | {"logits": outputs["logits"] * np.float32(1.002)}


class BadOptimiser(OnnxRuntime):
    def load(self, file, loading):
        session = super().load(file, loading)
        return _Approximate(session) if loading.optimise else session


class HalfCache(OpenVino):
    def load(self, file, loading):
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "u8"}
        return OpenVinoSession(openvino.Core().compile_model(file, "CPU", settings))


class _Remembering(Session):
    def __init__(self, session):
        self._session, self._outputs = session, {}

    def run(self, feeds):
        shapes = tuple(value.shape for value in feeds.values())
        return self._outputs.setdefault(shapes, self._session.run(feeds))


class StaleCrossCache(OnnxRuntime):
    def load(self, file, loading):
        session = super().load(file, loading)
        return _Remembering(session) if file.name.startswith("cross") else session


class _NeverCleared(OpenVinoSession):
    def reset(self):
        for state in self._request.query_state():
            if "recurrent_state" not in state.name:
                state.reset()


class KeepsRecurrentState(OpenVino):
    def load(self, file, loading):
        return _NeverCleared(super().load(file, loading)._compiled)


def all_in_fp16(job):
    from exportgate.make.deriving import edited
    from exportgate.make.rewrites.fp16 import to_fp16

    with edited(job) as models:
        for model in models.values():
            to_fp16(model, large=())


def drop_cache(job):
    from exportgate.exporters.onnx import export

    export(replace(job, options={**job.options, "cache": False}))


def keep_first_position(job):
    import onnx

    BUILT_IN["onnx-fused"].export(job)
    model = onnx.load(job.folder / "model.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        if bound := {"last position/-1": [0], f"last position/{2**62}": [1]}.get(tensor.name):
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(bound), tensor.name))
    onnx.save(model, job.folder / "model.onnx")


BUILT_IN = known_targets()
SPECIAL = {
    Fault(
        "first-position-kept",
        7,
        "test_last_position",
        None,
        ("llama",),
        "onnx-fused",
        "With `last_logits`, the head gets the first position.",
    ): replace(BUILT_IN["onnx-fused"].with_options(last_logits=True), export=keep_first_position),
    Fault(
        "state-not-reset",
        25,
        "test_repeated_call",
        None,
        (state_faults.HYBRID,),
        "openvino",
        "A new sequence starts with the last one's recurrent state.",
    ): replace(BUILT_IN["openvino"], runtime=KeepsRecurrentState()),
    Fault(
        "buffers-reused",
        16,
        "test_repeated_call",
        None,
        ("llama", "distilgpt2"),
        "onnx",
        "The runtime writes each call's logits over the last one's.",
    ): replace(ONNX, runtime=ReusesBuffers()),
    Fault(
        "optimiser-approximates",
        13,
        "test_prompt",
        None,
        ("llama",),
        "onnx",
        "With its optimisation on, the runtime's logits are 0.2% too large.",
    ): replace(ONNX, runtime=BadOptimiser()),
    Fault(
        "runtime-cache-int8",
        12,
        "test_precision",
        None,
        ("llama", "distilgpt2"),
        "openvino",
        "OpenVINO is left to keep an fp32 model's cache in 8 bits.",
    ): replace(BUILT_IN["openvino"], runtime=HalfCache()),
    Fault(
        "cache-dropped",
        19,
        "test_signature",
        None,
        ("llama",),
        "onnx",
        "The exporter writes no cache, so decoding is right but slow.",
    ): replace(ONNX, export=drop_cache),
    Fault(
        "cross-cache-stale",
        4,
        "test_one_token_per_step",
        None,
        ("trocr", "t5", "whisper"),
        "onnx",
        "Cross-attention's keys and values are kept from the last source of the same shape.",
    ): replace(ONNX, runtime=StaleCrossCache()),
    Fault(
        "all-in-fp16",
        8,
        "test_not_broken",
        None,
        ("flan-t5-small",),
        "onnx-fp16",
        "Every product is converted to fp16, T5's largest too.",
    ): replace(BUILT_IN["onnx-fp16"], export=all_in_fp16),
}
# Importing a file of faults adds them to FAULTS.
CATALOGUE = sorted([*FAULTS, *SPECIAL], key=lambda fault: fault.kind)


def as_target(fault):
    """A fault in a rounded export is a target, so that it has its base's twin. The others are plain foreign folders."""
    if fault in SPECIAL:
        return replace(SPECIAL[fault], name=fault.name)
    base = BUILT_IN[fault.base]
    return replace(
        base, name=fault.name, export=plant, parent=base, options={"fault": Option(fault.name, str)}, environment=None
    )


def is_foreign(fault):
    """A GGUF file says all that its twin needs, so a rounded one is foreign too."""
    if fault in SPECIAL:
        return False
    return fault.base.startswith("gguf") or BUILT_IN[fault.base].precision.name == "fp32"


def pytest_exportgate_targets():
    return [as_target(fault) for fault in CATALOGUE if not is_foreign(fault)]
