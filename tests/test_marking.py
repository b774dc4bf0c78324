"""The fast tests are told from those that export."""

import pytest

from tests import gate


@pytest.fixture
def run_later(tmp_path):
    return lambda: _list_cells(tmp_path)


def _list_cells(folder):
    return gate.run(folder, command=("exportgate", "list"))


def test_taking_the_store_marks_a_test(request, store):
    assert request.node.get_closest_marker("exports")


def test_a_fixture_whose_helper_starts_a_run_marks_a_test(request, run_later):
    assert request.node.get_closest_marker("exports")


def test_an_unmarked_test_cannot_start_a_run(request, tmp_path):
    assert not request.node.get_closest_marker("exports")
    unnoticed = vars(gate)["run"]
    with pytest.raises(RuntimeError, match="A fast test may not start a run"):
        unnoticed(tmp_path)
