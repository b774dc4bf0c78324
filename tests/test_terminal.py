"""What the terminal shows at the end of a run. No model is run."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from exportgate.core.quantities import size_in_words
from exportgate.matrix.schema import Source
from exportgate.matrix.selection import single_model
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.headline import headline
from exportgate.reports.screen import Screen, wrapped
from exportgate.reports.terminal import show_run
from exportgate.verdict.decision import exit_code
from tests.outcomes import outcome, scored_cell

COMMAND = "exportgate run -k 'test_padded_batch[m/t]' --model=some/long-name-of-a-model --artifact='my exports/a.onnx'"
WRONG = f"""The values of logits differ from the reference's: max_error is 0.000123456, over the limit of 0.0001 (fp32)
  pattern:   only with left padding (if you never pad on the left, declare --limit=padding=right)
  replay:    {COMMAND}"""
NO_MODEL = "There is no folder checkpoints/m.\nThe libraries' output is in reports/logs/m/{}.log"


def shown(cells, width=80):
    screen = Screen(width, colour=False)
    report = Report("", exit_code([cell.verdict for cell in cells]), {}, cells)
    show_run(screen, report, advice=(), files=["Report: reports/index.html"])
    return screen.text


def with_notes(cell, *notes):
    return replace(cell, about={**cell.about, "notes": list(notes)})


@pytest.fixture
def cells():
    checks = [outcome(check, "failed", message=WRONG) for check in ("test_padded_batch", "test_padded_decoding")]
    broken = scored_cell("a-target-with-a-long-name", "int8", 1234.5, others=checks)
    return [with_notes(cell, "right padding only") for cell in (scored_cell("onnx", "fp32", 90, [20, 21, 20]), broken)]


@pytest.mark.parametrize("width", [70, 80, 100])
def test_every_line_fits_and_no_number_is_broken(cells, width):
    text = shown(cells, width)
    assert max(map(len, text.splitlines())) <= width
    assert all(number in text for number in ("0.000123456", "1,234.5", "0.9993"))


def test_the_last_screen_has_the_verdict_the_cause_the_choice_and_the_files_in_that_order(cells):
    last_screen = "\n".join(shown(cells).splitlines()[-24:])
    parts = ("Failed: 1 artifact failed, 1 passed.", "only with left padding", "m: ship onnx", "Report: ")
    assert sorted(parts, key=last_screen.index) == list(parts)


def test_a_cause_and_a_note_are_each_said_once(cells):
    text = shown(cells, width=200)
    assert (text.count("only with left padding"), text.count("right padding only")) == (1, 1)
    assert "Failing in the same way: test_padded_decoding in m/a-target-with-a-long-name." in text


def test_two_faults_with_one_pattern_are_both_shown():
    messages = [f"{what}\n  pattern:   even for a single token" for what in ("The logits differ: 2", "There is NaN")]
    checks = [outcome(f"test_{number}", "failed", message=message) for number, message in enumerate(messages)]
    text = shown([scored_cell("onnx", "fp32", 90, others=checks)])
    assert all(words in text for words in ("The logits differ", "There is NaN"))


def test_an_error_that_several_targets_share_is_said_once():
    def lost(target):
        error = outcome("test_valid", "error", message=NO_MODEL.format(target))
        return CellReport("m", target, [error], about={"artifact": None})

    text = shown([lost("onnx"), lost("openvino")])
    assert (text.count("There is no folder"), "test_valid in m/openvino" in text) == (1, True)


def test_a_wrapped_command_can_still_be_pasted():
    lines = wrapped(f"  replay:    {COMMAND}", 60)
    assert len(lines) > 1
    assert shlex.split("\n".join(lines).removeprefix("  replay:").replace("\\\n", "")) == shlex.split(COMMAND)


def test_a_users_text_is_not_taken_for_markup():
    screen = Screen(80, colour=False)
    screen.table([["label"], ["[bold]a[/bold] :smile:"]])
    screen.lines(["[red]b[/red]"])
    assert screen.text == "label\n[bold]a[/bold] :smile:\n[red]b[/red]\n"


def test_a_run_that_fails_beside_its_checks_says_so():
    report = Report("", 1, {}, [scored_cell("onnx", "fp32", 90)])
    assert headline(report) == "Failed, but not in a check: 1 artifact passed"


@pytest.mark.parametrize(("size", "words"), [(412_300, "412 kB"), (25_700_000, "25.7 MB"), (13.21e9, "13.2 GB")])
def test_a_size_has_the_unit_that_suits_it(size, words):
    assert size_in_words(size) == words


def test_a_model_in_the_hubs_cache_is_named_by_its_repository():
    folder = "/cache/hub/models--distilbert--distilgpt2/snapshots/2290a62682d06624634c1f46a6ad5be0f47f38aa"
    model = single_model(folder, Path.cwd(), None, None, None)
    assert (model.name, model.source.public_name) == ("distilgpt2", "distilbert/distilgpt2")
    assert str(model.source) == "distilbert/distilgpt2"
    adapted = replace(model.source, adapter=Source(hub_id="team/lora"))
    assert str(adapted) == "distilbert/distilgpt2 with the adapter team/lora"
