"""Whether a cell fits the machine, how long it may take, and what is installed for a GPU."""

from types import SimpleNamespace

import pytest

from exportgate import builtin_target
from exportgate.cli.gpu_setup import gpu_commands, tensorrt_for
from exportgate.core import hardware, libraries
from exportgate.core.errors import NoRoom
from exportgate.plugin import devices
from exportgate.run import room
from exportgate.runtimes import cuda
from exportgate.runtimes.onnxruntime_cuda import OnnxRuntimeCuda

E4B = 7_500_000_000


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Return a function that says what is wrong with a target of E4B on a machine of so many gigabytes."""

    def refusal(target, memory, gpu=None, disk=1000, is_downloaded=False):
        monkeypatch.setattr(hardware, "free_memory", lambda: memory * 1e9)
        monkeypatch.setattr(cuda, "device_memory", lambda: gpu and gpu * 1e9)
        monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": disk * 1e9}))
        try:
            room.require_room(builtin_target(target), tmp_path, E4B, is_downloaded)
        except NoRoom as error:
            return str(error)
        return None

    return refusal


def test_a_cell_that_cannot_fit_says_what_it_needs_and_which_target_would(machine):
    assert machine("onnx-cuda", memory=128, gpu=80) is None
    assert machine("onnx-cuda", memory=128, gpu=24) == (
        "With 7.5 billion parameters, onnx-cuda needs at least 31.0 GB on the GPU (there is 24.0). "
        "The target onnx-cuda-fp16 would fit."
    )
    assert "32.0 GB of memory (there is 16.0). The target onnx-int8 would fit" in machine("onnx", memory=16)
    assert "No target would fit" in machine("onnx", memory=4)


def test_the_disk_counts_the_whole_chain_and_a_streamed_reference_until_the_model_is_downloaded(machine):
    assert machine("onnx-int8", memory=64, disk=40) is None
    assert "67.5 GB of disk" in machine("onnx-int8", memory=16, disk=40)
    assert machine("onnx-int8", memory=16, disk=40, is_downloaded=True) is None


@pytest.mark.parametrize(
    ("capability", "driver", "distribution"),
    [("SM90", 13, "tensorrt-cu13"), ("SM89", 13, "tensorrt-rtx-cu13-bindings"), ("SM89", 12, "tensorrt-cu12")],
)
def test_the_tensorrt_that_is_installed_suits_the_gpu(capability, driver, distribution):
    assert tensorrt_for(capability, driver)[0].startswith(f"{distribution}>=")


@pytest.mark.parametrize(
    ("driver", "replaces", "cure"), [(13, True, "exportgate setup gpu"), (12, False, "Upgrade the driver")]
)
def test_onnx_runtime_is_replaced_only_where_its_gpu_build_can_start(monkeypatch, capsys, driver, replaces, cure):
    monkeypatch.setattr("exportgate.runtimes.cuda.driver_obstacle", lambda: None)
    monkeypatch.setattr("exportgate.runtimes.cuda.driver_version", lambda: (driver, 4))
    monkeypatch.setattr("exportgate.runtimes.cuda.compute_capability", lambda: "SM90")
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    words = " ".join(word for command in gpu_commands() for word in command[1:])
    assert f"tensorrt-cu{driver}" in words
    assert ("onnxruntime" in words) == replaces
    assert ("Leaving out onnxruntime-gpu" in capsys.readouterr().out) != replaces
    assert cure in OnnxRuntimeCuda().device_obstacle()


def test_a_run_that_one_gpu_runtime_stops_names_the_targets_that_would_work(monkeypatch, tmp_path):
    targets = [builtin_target(name) for name in ("onnx-cuda", "tensorrt-fp16")]
    for target, obstacle in zip(targets, ["the driver is too old.", None], strict=True):
        monkeypatch.setattr(type(target.runtime), "obstacle", lambda _, obstacle=obstacle: obstacle)
    monkeypatch.setattr(devices, "_asked_in_worker", lambda *_: None)
    cells = [SimpleNamespace(target=target, gpu=True) for target in targets]
    with pytest.raises(pytest.UsageError, match=r"too old\.\n.*select them: --target=tensorrt-fp16$"):
        devices.require_gpu(cells, SimpleNamespace(logs=tmp_path, tell=print), for_reference=False)


def test_advice_names_an_extras_libraries_and_never_exportgate_itself():
    assert libraries.pip_install("peft") == "pip install 'peft<1,>=0.22'"
