"""What can be shown of the GPU targets with no GPU."""

import os
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from exportgate.exporters import tensorrt
from exportgate.exporters._tensorrt_profile import profile

from exportgate import builtin_target
from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.core.precision import Rounding
from exportgate.graphs.signature import Port
from exportgate.models.graph.stepper import Stepper
from exportgate.models.pytorch.study import study
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import TokenPlan
from exportgate.plan.probe_requests import Trace
from exportgate.plan.sides import REFERENCE, ReferenceSide
from exportgate.plugin.devices import choose_gpu
from exportgate.run import loaded_models
from exportgate.run.executor import ArtifactExecutor
from exportgate.runtimes import cuda
from exportgate.runtimes.base import Loading
from exportgate.runtimes.tensorrt import DISTRIBUTIONS, EngineSession
from exportgate.runtimes.tensorrt_rtx import Kernels
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests import gate
from tests.stand_ins import BoundOnCpu, Driver, StandInTensorRt, Status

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
    assert (cuda.driver_obstacle(), cuda.device_name()) == (None, "A stand-in")
    driver.cuInit = lambda flags: (Status.CUDA_ERROR_NO_DEVICE,)
    assert "sees none (CUDA_ERROR_NO_DEVICE). Check nvidia-smi" in cuda.driver_obstacle()
    assert (cuda.device_name(), cuda.compute_capability()) == (None, None)


def test_a_driver_that_is_too_old_for_the_wheels_is_named(monkeypatch):
    monkeypatch.setattr(cuda, "_driver", Driver)
    monkeypatch.setattr("exportgate.runtimes.tensorrt.import_tensorrt", lambda: None)
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None)
    monkeypatch.setattr(cuda, "compute_capability", lambda: "SM86")
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    for major in (12, 13):
        monkeypatch.setattr("onnxruntime.cuda_version", f"{major}.9")
        monkeypatch.setattr(libraries, "version", lambda name, major=major: f"tensorrt-rtx-cu{major}-bindings" in name)
        for target in ("onnx-cuda", "tensorrt"):
            obstacle = builtin_target(target).runtime.device_obstacle()
            assert "for CUDA 13, and NVIDIA's driver here is for CUDA 12.8" in obstacle if major == 13 else not obstacle


def test_counting_gpus_does_not_start_the_driver_before_one_is_chosen(tmp_path, monkeypatch):
    (tmp_path / "cuda" / "bindings").mkdir(parents=True)
    for name in ("__init__", "bindings/__init__"):
        (tmp_path / "cuda" / f"{name}.py").touch()
    (tmp_path / "cuda" / "bindings" / "driver.py").write_text("cuInit = cuDeviceGetCount = lambda *flags: (0, 3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cuda, "_driver", lambda: pytest.fail("the driver was started"))
    choose_gpu(None, place_on_machine=1, workers_on_machine=2)
    assert os.environ == {"CUDA_VISIBLE_DEVICES": "1"}


def test_specialised_and_fallback_kernels_are_each_run_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_driver", Driver)
    trt = Mock()
    strategies = trt.DynamicShapesKernelSpecializationStrategy
    for defaults, strategy, kind in [(False, strategies.EAGER, "specialised"), (True, strategies.NONE, "fallback")]:
        engine = Mock(num_io_tensors=0)
        kernels = Kernels(trt, engine, Path("model.engine"), Loading("", defaults=defaults, kernels=tmp_path))
        assert EngineSession(trt, engine, cuda.Device(), kernels).settings()["kernels"] == kind
        (config,) = engine.create_execution_context.call_args.args
        assert config.dynamic_shapes_kernel_specialization_strategy is strategy
        # Kept kernels would take the place of the fallback.
        assert config.set_runtime_cache.called is not defaults


def test_compiled_kernels_are_kept_for_the_next_load(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_driver", Driver)

    def load_and_run_twice():
        engine = Mock(num_io_tensors=0)
        cache = engine.create_runtime_config().create_runtime_cache()
        cache.serialize.return_value = b"compiled"
        kernels = Kernels(Mock(), engine, Path("model.engine"), Loading("", kernels=tmp_path / "new"))
        session = EngineSession(Mock(), engine, cuda.Device(), kernels)
        session.run({})
        session.run({})
        return cache

    first, second = load_and_run_twice(), load_and_run_twice()
    assert (first.deserialize.call_count, first.serialize.call_count) == (0, 1)
    second.deserialize.assert_called_once_with(b"compiled")


@pytest.mark.parametrize("runtime", [BoundOnCpu(), StandInTensorRt()], ids=["ONNX Runtime", "TensorRT"])
def test_a_timed_prompt_brings_one_position_to_the_host(runtime, llama_onnx, llama_checkpoint, monkeypatch):
    monkeypatch.setattr(cuda, "_driver", None)
    file, loading = llama_onnx / "model.onnx", Loading("text-generation", options=OPTIONS)
    task, checkpoint = TASKS["text-generation"], Checkpoint(llama_checkpoint, "")
    source = SourceModel(task, checkpoint, study(task, checkpoint, None), None)
    session, wiring = runtime.load(file, loading), source.wire({"model": runtime.inspect(file, loading)}, {}, None)
    tokens = np.arange(3, 43).reshape(2, 20)

    def logits(session):
        return Stepper({"model": session}, wiring.decoder, source.facts, 2, {}).step(tokens)["logits"][:, -1]

    last = logits(session.for_timing())
    assert cuda._driver().downloaded == last.nbytes
    np.testing.assert_array_equal(last, logits(session))


def test_an_engines_fp16_products_are_summed_in_fp32(tmp_path):
    half, weights = onnx.TensorProto.FLOAT16, np.full((4096, 1), 1, np.float16)
    ports = [[onnx.helper.make_tensor_value_info(name, half, [1, size])] for name, size in (("x", 4096), ("y", 1))]
    node, stored = onnx.helper.make_node("MatMul", ["x", "w"], ["y"]), onnx.numpy_helper.from_array(weights, "w")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "g", *ports, [stored])), tmp_path / "a.onnx")
    (tmp_path / "new").mkdir()
    made = onnx.load(tensorrt._with_fp32_sums(tmp_path / "a.onnx", tmp_path / "new"))
    steps = [(node.op_type, *(each.i for each in node.attribute)) for node in made.graph.node]
    assert steps == [*[("Cast", onnx.TensorProto.FLOAT)] * 2, ("MatMul",), ("Cast", half)]
    assert (made.graph.initializer[0].data_type, made.graph.node[-1].output) == (half, ["y"])


def test_spare_buffers_are_freed_before_memory_runs_out(monkeypatch):
    driver = Driver(memory=4096)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    device = cuda.Device()
    device.release(device.allocate(2000), 2000)
    assert [device.allocate(4000)] == list(driver.blocks)
    with pytest.raises(RuntimeError, match="the GPU is out of memory"):
        device.allocate(1)


def test_profiles_cover_the_cache_and_the_mask():
    assert profile(INPUTS, OPTIONS) == {
        "input_ids": ((1, 1), (1, 32), (2, 2048)),
        "attention_mask": ((1, 1), (1, 64), (2, 4095)),
        "past_key_values.0.key": ((1, 2, 0, 16), (1, 2, 32, 16), (2, 2, 2047, 16)),
    }
    with pytest.raises(GateError, match="Set min_length = 1, or cache = false"):
        profile(INPUTS, OPTIONS | {"min_length": 8})


def test_positions_on_a_grid_have_their_batch_on_the_second_axis():
    shapes = profile(INPUTS | {"position_ids": Port("int64", (3, None, None))}, OPTIONS)
    assert shapes["position_ids"] == ((3, 1, 1), (3, 1, 32), (3, 2, 2048))


def test_trtexec_gets_the_profile(tmp_path, monkeypatch):
    script = tmp_path / "trtexec"
    script.write_text(
        f"#!{sys.executable}\nimport sys\nopen(sys.argv[2].partition('=')[2], 'w').write(' '.join(sys.argv))"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    tensorrt._build_with_trtexec(tmp_path / "a.onnx", tmp_path / "a.engine", profile(INPUTS, OPTIONS), 512)
    words = (tmp_path / "a.engine").read_text().split()
    assert "--minShapes=input_ids:1x1,attention_mask:1x1,past_key_values.0.key:1x2x0x16" in words
    assert "--optShapes=input_ids:1x32,attention_mask:1x64,past_key_values.0.key:1x2x32x16" in words
    assert "--maxShapes=input_ids:2x2048,attention_mask:2x4095,past_key_values.0.key:2x2x2047x16" in words
    assert {"--memPoolSize=workspace:512", "--noTF32"} <= set(words)
    tensorrt._build_with_trtexec(tmp_path / "a.onnx", tmp_path / "a.engine", {}, OPTIONS["workspace_mb"])
    assert "--memPoolSize" not in (tmp_path / "a.engine").read_text()


@pytest.mark.skipif(not libraries.version(DISTRIBUTIONS), reason="TensorRT does not install on this platform")
def test_real_engines_build(tmp_path, store):
    text = LLAMA + '[targets.plain]\nbase = "tensorrt"\nfrom = "optimum"\nmax_length = 64\n'
    names = ["tensorrt-fp16", *["tensorrt", "tensorrt-int8", "plain"] * gate.ALL]
    outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", *(f"--target={name}" for name in names))
    code, status = (5, "built") if cuda.driver_obstacle() else (0, "passed")
    assert (outcome.code, list(outcome.statuses().values())) == (code, [status] * len(names)), outcome.output
    assert all(cell["artifact"]["files"]["model.engine"] > 100_000 for cell in outcome.cells.values())


@pytest.mark.skipif(not libraries.version(DISTRIBUTIONS), reason="TensorRT does not install on this platform")
@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_an_engine_builds_for_each_gemma_miniature(tmp_path, store):
    text = "".join(f'[models.{name}]\nminiature = "{name}"\n' for name in ("gemma", "gemma2", "gemma3", "gemma4"))
    for name in ("gemma3", "gemma4"):
        text += f'[models.{name}-vision]\nminiature = "{name}"\ntask = "image-text-to-text"\n'
    outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}", "--target=tensorrt-fp16")
    assert list(outcome.statuses().values()) == ["built" if cuda.driver_obstacle() else "passed"] * 6, outcome.output


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
@pytest.mark.parametrize(
    ("miniature", "task"),
    [("gemma4", "image-text-to-text"), ("t5", "text2text-generation")],
)
def test_the_gpu_sessions_drive_a_model_of_several_graphs(miniature, task, tmp_path, store):
    text = f'[models.m]\nminiature = "{miniature}"\ntask = "{task}"\ntargets = ["stand-in", "bound"]\n'
    gate.use_backends(gate.write_matrix(tmp_path, text), "tests.stand_ins")
    outcome = gate.run(tmp_path, f"--store={store}")
    assert list(outcome.statuses().values()) == ["passed"] * 2, outcome.output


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


def test_fallback_kernels_are_held_to_the_usual_limits_even_in_a_miniature(tmp_path, store):
    text = LLAMA + 'targets = ["right-fallback", "wrong-fallback"]\n'
    gate.use_backends(gate.write_matrix(tmp_path, text), "tests.stand_ins")
    outcome = gate.run(tmp_path, f"--store={store}", "--no-diagnosis", "-k", "test_runtime_defaults")
    assert outcome.statuses() == {"gpu/right-fallback": "passed", "gpu/wrong-fallback": "failed"}, outcome.output
    assert "with the runtime's defaults" in outcome.output


def test_no_twin_moves_to_a_gpu_on_which_the_reference_answers_wrongly(monkeypatch):
    asked = []

    def hold(doing, load, source, side, weights):
        asked.append((load.__name__, side))
        if load is loaded_models.load_reference_on_gpu:
            raise GateError("The source's answer on the GPU differs")

    monkeypatch.setattr(loaded_models, "Worker", lambda launcher: Mock(hold=hold))
    monkeypatch.setattr(loaded_models, "replace", lambda launcher, fresh: launcher)
    cell = Mock()
    cell.context.cell.clients, cell.model.recording = (), None
    cell.model.source.facts = Mock(module=None, parameters=Mock(needed=10**8))
    twin = ReferenceSide(rounding=Rounding(activations="fp16"))
    loaded_models.LoadedModels(cell)._load_reference(twin)
    assert asked == [("load_reference_on_gpu", REFERENCE), ("load_reference", twin)]


@pytest.mark.parametrize(("fails_on", "places"), [({"GPU"}, "GPU CPU CPU"), ({"GPU", "CPU"}, "GPU CPU GPU CPU")])
def test_what_fails_on_the_gpu_is_asked_of_the_cpu_which_is_kept_only_if_it_answers(fails_on, places, monkeypatch):
    asked = []

    def hold(doing, load, *arguments):
        place = "GPU" if load is loaded_models.load_reference_on_gpu else "CPU"

        def call(*arguments):
            asked.append(place)
            if place in fails_on:
                raise GateError("out of memory")
            return "an answer"

        worker.call = call
        return worker

    worker = Mock(hold=hold)
    monkeypatch.setattr(loaded_models, "Worker", lambda launcher: worker)
    monkeypatch.setattr(loaded_models, "replace", lambda launcher, fresh: launcher)
    export = Mock()
    export.context.cell.clients, export.model.recording = (), None
    export.model.source.facts = Mock(module=None, parameters=Mock(needed=10**8))
    export.artifact.files = {}
    monkeypatch.setattr("exportgate.run.executor.Timings", Mock())
    executor = ArtifactExecutor(export)
    first, second = (Trace(REFERENCE, Probe("a token", plan=TokenPlan.of((token,)))) for token in (3, 4))
    executor.run([first])
    executor.run([second])
    assert (asked, executor.reference_devices) == (places.split(), ["CPU", "GPU"])
    if "CPU" not in fails_on:
        assert executor.fetch(first) == "an answer"


def test_a_bound_session_does_not_keep_earlier_steps_alive(llama_onnx, monkeypatch):
    monkeypatch.setattr(cuda, "_driver", None)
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


@pytest.mark.skipif(not gate.ALL or not libraries.version(DISTRIBUTIONS), reason="only in make test-all")
def test_attention_with_32_heads_builds_with_the_default_workspace(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]>
    g (float[b,32,n,64] q, float[b,32,64,t] k, float[b,32,t,64] v, float[b,1,n,t] m) => (float[b,32,n,64] y) {
        s = MatMul(q, k) masked = Add(s, m) p = Softmax(masked) y = MatMul(p, v)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "a.onnx")
    sizes = [(1, 1, 1), (1, 32, 64), (2, 2048, 4095)]
    ports = [((b, 32, n, 64), (b, 32, 64, t), (b, 32, t, 64), (b, 1, n, t)) for b, n, t in sizes]
    shapes = dict(zip("qkvm", zip(*ports, strict=True), strict=True))
    tensorrt._build(tmp_path / "a.onnx", tmp_path / "a.engine", shapes, OPTIONS["workspace_mb"])
    assert (tmp_path / "a.engine").stat().st_size > 100_000
