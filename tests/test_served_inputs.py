"""What a client makes of an image or a recording is held to the source's features, with no allowance beyond that."""

import json
import shutil

import numpy as np
import pytest

from exportgate.judge.serving.feature_limits import image_measures, sound_measures
from exportgate.judge.tolerances import all_hold
from exportgate.models.base import Features
from exportgate.models.clients.openvino_genai import misrounded_size
from exportgate.tasks.modalities.image_files import draw_image
from tests import gate

# By miniature: its task, and a change of 10% to the settings that only the engine reads.
IN_THE_ENGINE = {"whisper": ("automatic-speech-recognition", {"n_fft": 440})}
if gate.ALL:
    IN_THE_ENGINE["gemma3"] = ("image-text-to-text", {"image_std": [0.55] * 3})
    IN_THE_ENGINE["llava"] = ("image-text-to-text", {"image_std": [0.295, 0.287, 0.303]})
OWN_CLIENTS = """
import numpy as np
import onnxruntime
from PIL import Image
from exportgate import Client, Features, Server

class Hidden(Server):
    def change(self, pixels):
        return pixels * 1.1

    def pixel_values(self, query):
        pixels = np.asarray(Image.fromarray(query.images[0]).resize((32, 32), Image.Resampling.BILINEAR))
        return (self.change(pixels.astype(np.float32)) / 127.5 - 1).transpose(2, 0, 1)[None]

    def outputs(self, queries):
        session = onnxruntime.InferenceSession(self.serving.graph)
        return [{"logits": session.run(["logits"], {"pixel_values": self.pixel_values(q)})[0][0]} for q in queries]

class Brighter(Hidden):
    def features(self, query):
        return [Features("pixel_values", self.pixel_values(query))]

class Rounds(Brighter):
    def change(self, pixels):
        pixels[::4] += 1
        return pixels

class Overstates(Rounds):
    def outputs(self, queries):
        return [{"logits": row["logits"] * 1.02} for row in super().outputs(queries)]

def pytest_exportgate_clients():
    return [Client(each.__name__.lower(), each, (".onnx",)) for each in (Hidden, Brighter, Rounds, Overstates)]
"""
INPUTS_AND_ANSWERS = "test_client_tokens or test_client_answers"


def entry(name):
    task = IN_THE_ENGINE[name][0]
    text = f'[models.{name}]\nminiature = "{name}"\ntask = "{task}"\nclients = ["openvino-genai"]\n'
    return text if name == "whisper" else text + 'inputs = "asked.jsonl"\n'


@pytest.mark.parametrize("name", IN_THE_ENGINE)
def test_openvino_genai_passes_a_sound_folder_and_fails_one_whose_preprocessing_is_off(tmp_path, store, name):
    # The engine misrounds this size for LLaVA. A question may also come with no image.
    draw_image(3).resize((82, 41)).save(tmp_path / "a.png")
    (tmp_path / "asked.jsonl").write_text('{"images": ["a.png"], "text": "Which?"}\n{"text": "Hello"}\n')
    gate.write_matrix(tmp_path, entry(name) + 'targets = ["openvino"]\n')
    sound = gate.run(tmp_path, f"--store={store}", "-k", f"{INPUTS_AND_ANSWERS} or test_extra_graphs")
    assert [check["status"] for check in sound.cells[f"{name}/openvino"]["checks"]] == ["passed"] * 3, sound.output
    assert sound.check(f"{name}/openvino", "test_client_tokens")["metrics"]["feature_error"] < 1.01

    copy = shutil.copytree(store / name / "openvino", tmp_path / "off")
    file = copy / "openvino_genai" / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | IN_THE_ENGINE[name][1]))
    gate.write_matrix(tmp_path, entry(name) + 'targets = []\nartifacts.off.path = "off"\n')
    off = gate.run(tmp_path, f"--store={store}", "-k", INPUTS_AND_ANSWERS)
    assert off.failed(f"{name}/off") == {"test_client_tokens", "test_client_answers"}, off.output
    assert "the fault is in the preprocessing" in off.check(f"{name}/off", "test_client_answers")["message"]


def test_only_a_resize_that_rounds_otherwise_is_allowed_for(tmp_path, store):
    clients = ["hidden", "brighter", "rounds", "overstates"]
    gate.write_matrix(tmp_path, f'[models.vit]\nminiature = "vit"\nclients = {json.dumps(clients)}\n')
    (tmp_path / "conftest.py").write_text(OWN_CLIENTS)
    outcome = gate.run(tmp_path, f"--store={store}", "-k", "test_client_answers")
    message = outcome.check("vit/onnx", "test_client_answers")["message"]
    faults = [line.partition(".")[0] for line in message.splitlines() if "the fault is in" in line]
    assert faults == [
        "hidden: the fault is in the engine",
        "brighter: the fault is in the preprocessing",
        "overstates: the fault is in the engine",
    ], message


@pytest.mark.parametrize(("levels", "share", "holds"), [(2, 0.1, True), (3, 0.01, False), (1, 1, False)])
def test_an_image_may_be_two_levels_off_in_a_few_pixels(levels, share, holds):
    expected, served = np.zeros(100), np.zeros(100)
    served[: int(100 * share)] = levels / 255
    assert all_hold(image_measures(Features("pixel_values", served), expected, 1 / 255)) == holds


@pytest.mark.parametrize(("error", "holds"), [(5e-5, True), (np.log10(1.01**2) / 4, False), (np.nan, False)])
def test_a_recording_may_not_be_one_per_cent_louder(error, holds):
    assert all_hold(sound_measures(Features("input_features", np.full(100, error)), np.zeros(100))) == holds


def test_the_engines_own_size_is_used_only_where_it_misrounds():
    assert [misrounded_size(*size, 336) for size in ((600, 400), (400, 600), (640, 480))] == [
        (503, 336),
        (336, 503),
        None,
    ]


def test_a_prompt_that_is_numbered_from_one_gets_the_positions_of_its_mask():
    import openvino
    from openvino import opset13 as ops

    from exportgate.make.rewrites.openvino_ir import anchor_positions

    feeds = {"position_ids": [[1, 2, 3], [0, 0, 1]], "attention_mask": [[1, 1, 1], [0, 1, 1]], "beam_idx": [0, 1]}
    ports = [ops.parameter([-1] * np.ndim(value), np.int64, name=name) for name, value in feeds.items()]
    model = openvino.Model([ops.abs(ports[0])], ports)
    anchor_positions(model)
    positions = openvino.compile_model(model, "CPU")({name: np.array(value) for name, value in feeds.items()})[0]
    assert positions.tolist() == [[0, 1, 2], [0, 0, 1]]
