"""What can be shown of the GPU targets with no GPU."""

import sys
import weakref

import numpy as np
import pytest
from exportgate.exporters import tensorrt

from exportgate import builtin_target
from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.graphs.signature import Port
from exportgate.runtimes import cuda
from exportgate.runtimes.base import Loading
from exportgate.runtimes.tensorrt import DISTRIBUTIONS
from tests import gate
from tests.stand_ins import BoundOnCpu, Driver, Status

LLAMA = '[models.gpu]\nminiature = "llama"\n'
INPUTS = {
    "input_ids": Port("int64", (None, None)),
    "attention_mask": Port("int64", (None, None)),
    "past_key_values.0.key": Port("float32", (None, 2, None, 16)),
}
OPTIONS = builtin_target("tensorrt").settings


def test_each_reason_for_no_gpu_has_its_cure(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(GateError, match="pip install cuda-bindings"):
        cuda.Device()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "driver is not installed" in cuda.driver_obstacle()
    driver = Driver()
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (cuda.driver_obstacle(), cuda.device_name(), cuda.visible_devices()) == (None, "A stand-in", ["0"])
    driver.cuInit = lambda flags: (Status.CUDA_ERROR_NO_DEVICE,)
    assert "sees none (CUDA_ERROR_NO_DEVICE). Check nvidia-smi" in cuda.driver_obstacle()
    assert (cuda.device_name(), cuda.compute_capability(), cuda.visible_devices()) == (None, None, [])


def test_spare_buffers_are_freed_before_memory_runs_out(monkeypatch):
    driver = Driver(memory=4096)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    device = cuda.Device()
    device.release(device.allocate(2000), 2000)
    assert [device.allocate(4000)] == list(driver.blocks)
    with pytest.raises(RuntimeError, match="the GPU is out of memory"):
        device.allocate(1)


def test_profiles_cover_the_cache_and_the_mask():
    assert tensorrt.profile(INPUTS, OPTIONS) == {
        "input_ids": ((1, 1), (1, 32), (2, 2048)),
        "attention_mask": ((1, 1), (1, 64), (2, 4095)),
        "past_key_values.0.key": ((1, 2, 0, 16), (1, 2, 32, 16), (2, 2, 2047, 16)),
    }
    with pytest.raises(GateError, match="Set min_length = 1, or cache = false"):
        tensorrt.profile(INPUTS, OPTIONS | {"min_length": 8})


def test_trtexec_gets_the_profile(tmp_path, monkeypatch):
    script = tmp_path / "trtexec"
    script.write_text(
        f"#!{sys.executable}\nimport sys\nopen(sys.argv[2].partition('=')[2], 'w').write(' '.join(sys.argv))"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    tensorrt._build_with_trtexec(tmp_path / "a.onnx", tmp_path / "a.engine", tensorrt.profile(INPUTS, OPTIONS), 512)
    words = (tmp_path / "a.engine").read_text().split()
    assert "--minShapes=input_ids:1x1,attention_mask:1x1,past_key_values.0.key:1x2x0x16" in words
    assert "--optShapes=input_ids:1x32,attention_mask:1x64,past_key_values.0.key:1x2x32x16" in words
    assert "--maxShapes=input_ids:2x2048,attention_mask:2x4095,past_key_values.0.key:2x2x2047x16" in words
    assert {"--memPoolSize=workspace:512", "--noTF32"} <= set(words)


@pytest.mark.skipif(not libraries.version(DISTRIBUTIONS), reason="TensorRT does not install on this platform")
def test_real_engines_build(tmp_path, store):
    text = LLAMA + '[targets.plain]\nbase = "tensorrt"\nfrom = "optimum"\nmax_length = 64\n'
    names = ["tensorrt", "tensorrt-fp16", "tensorrt-int8", "plain"]
    outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", *(f"--target={name}" for name in names))
    code, status = (5, "built") if cuda.driver_obstacle() else (0, "passed")
    assert (outcome.code, list(outcome.statuses().values())) == (code, [status] * 4), outcome.output
    assert all(cell["artifact"]["files"]["model.engine"] > 100_000 for cell in outcome.cells.values())


def test_the_gpu_sessions_pass_every_suite_on_stand_ins(tmp_path, store):
    text = LLAMA + 'targets = ["stand-in", "stand-in-fp16", "narrow", "bound", "onnx-qdq"]\n'
    text += "budgets.onnx-qdq = { max_kl = 0.05, min_top1 = 0.7 }\n"
    text += '[targets.narrow]\nbase = "stand-in"\nfrom = "onnx-nocache"\nmin_length = 8\nmax_length = 48\n'
    text += '[models.lost]\nminiature = "llama"\ntargets = ["falls-back"]\n'
    gate.use_backends(gate.write_matrix(tmp_path, text), "tests.stand_ins")
    outcome = gate.run(tmp_path, f"--store={store}")
    assert list(outcome.statuses().values()) == ["passed"] * 5, outcome.output
    fallen = gate.run(tmp_path, f"--store={store}", "--target=falls-back", "-k", "lost and test_precision")
    assert "fell back to the CPU" in fallen.check("lost/falls-back", "test_precision")["message"]


def test_a_bound_session_does_not_keep_earlier_steps_alive(llama_onnx):
    session = BoundOnCpu().load(llama_onnx / "model.onnx", Loading("text-generation"))
    names = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    cache, earlier = dict.fromkeys(names, np.zeros((1, 2, 0, 16), np.float32)), []
    for step in range(5):
        feeds = {"input_ids": [[7]], "attention_mask": [[1] * (step + 1)], "position_ids": [[step]]}
        feeds = {name: np.array(value) for name, value in feeds.items()}
        outputs = session.run(feeds | {f"past_key_values.{name}": value for name, value in cache.items()})
        cache = {name: outputs[f"present.{name}"] for name in names}
        earlier.append(weakref.ref(cache["0.key"]))
    assert [reference() is not None for reference in earlier] == [False] * 4 + [True]
