"""With a core to spare, the reference answers while the model is being exported."""

import pytest

from tests import gate

# Writes a line each time that the reference is asked, which says in which thread that was.
WATCHING = """
import threading
from exportgate.run.stored_answers import StoredAnswers

fill = StoredAnswers.fill

def watched(self, worker, requests):
    with open("asked.txt", "a") as file:
        print("after" if threading.current_thread() is threading.main_thread() else "beside", file=file)
    return fill(self, worker, requests)

StoredAnswers.fill = watched
"""


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_it_has_answered_the_whole_plan_when_the_export_is_done(tmp_path):
    gate.write_matrix(tmp_path, '[models.m]\nminiature = "gpt2"\ntargets = ["onnx"]\n')
    (tmp_path / "conftest.py").write_text(WATCHING)
    selection = "test_padded_batch or test_one_token_per_step or test_greedy_generation"
    outcome = gate.run(tmp_path, "-k", selection, environment={"OMP_NUM_THREADS": "2"})
    assert (outcome.code, outcome.statuses()) == (0, {"m/onnx": "passed"}), outcome.output
    assert (tmp_path / "asked.txt").read_text().split() == ["beside"]
