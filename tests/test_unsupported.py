"""A type that is known not to work gets its cause, from the product and on the sweep's page."""

import pytest

from benchmarks.sweep_page import page
from exportgate.core.errors import GateError
from exportgate.tasks.unsupported import CAUSES, explaining
from tests import gate

CAUSE = CAUSES["text-generation"]["musicgen"]


def test_the_cause_comes_before_the_error(tmp_path, store):
    gate.write_matrix(tmp_path, '[models.music]\nminiature = "musicgen"\ntargets = ["onnx"]\n')
    outcome = gate.run(tmp_path, f"--store={store}", "-k", "test_signature")
    cause, error, *_ = outcome.check("music/onnx", "test_signature")["message"].splitlines()
    assert (outcome.code, cause) == (1, f"musicgen is not supported. {CAUSE}")
    assert error.startswith("Cannot make a miniature of musicgen")
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize(("task", "message"), [("text-generation", "^musicgen is not"), ("feature-extraction", "^no$")])
def test_a_checkpoint_gets_the_cause_for_its_task_only(tmp_path, task, message):
    (tmp_path / "config.json").write_text('{"model_type": "musicgen"}')
    with pytest.raises(GateError, match=message), explaining(tmp_path, task):
        raise GateError("no")


def test_the_page_gives_the_cause_and_counts_what_was_not_run():
    def result(verdict):
        return {"onnx": verdict, "openvino": verdict, "experts": False}

    causal = {"llama": result("passes"), "musicgen": result("no miniature: TypeError"), "opt": None}
    text = page({"text-generation": causal, "feature-extraction": {"bert": result("passes")}})
    assert "| `text-generation` | 3 | 1 | 1 | 1 |" in text
    assert f"| `musicgen` | no miniature: {CAUSE} | the same |" in text
    assert "## Passes on both\n\n`llama`\n" in text
    assert text.count("## Passes") == 1
