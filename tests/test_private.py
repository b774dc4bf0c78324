"""What people publish holds none of their inputs, and no absolute path."""

import json
import re
import shutil
from pathlib import Path

import pytest

from exportgate.core.private import in_full, in_public, name_input, private, public_path
from exportgate.make.folders.local_paths import remove_local_paths
from exportgate.metrics.fingerprint import OutputFingerprint, drift, word_digests
from exportgate.metrics.found import Found, dumped
from exportgate.reports.baseline_answers import stored_answer
from exportgate.store.objects import Store
from tests import gate
from tests.test_sources import edit_weights

SECRET = "Zebediah"


def test_a_message_is_shown_whole_or_without_its_quotations():
    message = f"On {name_input(SECRET, 'a.txt, line 3')}, it says {private(repr(private('hi')), instead='otherwise')}."
    assert in_full(message) == f"On a.txt, line 3 ('{SECRET}'), it says '\\ufdd0hi\\ufdd1\\ufdd2'."
    assert in_public(message) == "On a.txt, line 3, it says otherwise."
    assert in_public(message[: message.index(SECRET) + 4]) == "On a.txt, line 3"


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("no export at /home/ann/project/out/model.onnx.", "no export at out/model.onnx."),
        ("'--model=/data/ann/models/tiny' (/data/x)", "'--model=.../tiny' (.../x)"),
        ("/home/ann/project-2/a.txt, line 3", ".../a.txt, line 3"),
        ("/home/Jane Doe/secret proj/m.onnx is lost; file:///home/x/y", ".../m.onnx is lost; .../y"),
        ("hf://owner/repo/onnx/model.onnx, a/b/c, 1 / 2, 3 ms + 2/token, </pre>", None),
    ],
)
def test_an_absolute_path_becomes_relative_or_loses_its_folders(text, public):
    assert in_public(text, Path("/home/ann/project")) == (public or text)


def test_a_public_path():
    home = Path("/home/ann")
    assert [public_path(each, home) for each in ("/home/ann/a/b", "/My Models/b", "a/b")] == ["a/b", ".../b", "a/b"]


def test_an_artifacts_settings_and_manifest_lose_their_absolute_paths(tmp_path):
    def export(folder):
        (folder / "config.json").write_text('{"text": {"_name_or_path": "/home/ann/base", "limit": Infinity}}')
        (folder / "tokenizer_config.json").write_text('{"name_or_path":"a/b","eos_token":"/s/"}')
        remove_local_paths(folder)

    folder = Store(tmp_path).obtain({"options": {"python": "/home/ann/bin/python"}}, export, print).path
    assert json.loads((folder / "config.json").read_bytes()) == {"text": {"limit": float("inf")}}
    assert (folder / "tokenizer_config.json").read_text() == '{"name_or_path":"a/b","eos_token":"/s/"}'
    assert json.loads((folder / "manifest.json").read_bytes())["recipe"] == {"options": {"python": ".../python"}}


def test_a_baseline_keeps_no_words_of_a_reply_a_span_or_a_transcript():
    found = dumped([Found("PER", (0, 0, 8, 1), 0.9, SECRET)])
    answer = OutputFingerprint(SECRET, SECRET, found=found, transcript=word_digests(SECRET))
    stored = stored_answer("id", answer, "a.txt, line 1")
    assert (stored["input"], "PER" in stored["found"], SECRET in json.dumps(stored)) == ("a.txt, line 1", True, False)
    transcripts = [OutputFingerprint("", "", transcript=word_digests(text)) for text in ("a b c 字", "a b d 字", "")]
    assert [drift(transcripts[0], each) for each in transcripts] == [0, 0.25, 1]


def test_no_published_file_of_a_failing_run_holds_an_input_or_a_path(tmp_path, store, llama_checkpoint, llama_onnx):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    source = shutil.copytree(llama_checkpoint, elsewhere / "tiny")
    config = json.loads((source / "config.json").read_bytes())
    (source / "config.json").write_text(json.dumps(config | {"_name_or_path": str(elsewhere / "base"), "private": 1}))
    shutil.copytree(llama_onnx, elsewhere / "theirs")
    (elsewhere / "prompts.txt").write_text("".join(f"{SECRET} lives at number {n}.\n" for n in range(6)))
    text = f'[models.private]\nsource = "{source}"\ninputs = "{elsewhere / "prompts.txt"}"\ntargets = ["onnx"]\n'
    text += f'artifacts.theirs.path = "{elsewhere / "theirs"}"\n'
    arguments = f"--store={store}", "--junitxml=junit.xml", "--no-diagnosis", "-k"

    saving = gate.run(gate.write_matrix(project, text), *arguments, "own_inputs", "--save-baseline=base.json")
    assert saving.code == 0, saving.output
    edit_weights(source, lambda weights: weights["model.norm.weight"].fill(3))
    text += f'artifacts.lost.path = "{elsewhere / "lost"}"\n'
    selection = "own_inputs or test_drift or test_other_outputs"
    failing = gate.run(gate.write_matrix(project, text), *arguments, selection, "--baseline=base.json")
    assert failing.failed("private/theirs") == {"test_own_inputs", "test_own_inputs_within_budget", "test_drift"}

    published = [project / "base.json", project / "junit.xml", project / "reports" / "summary.md"]
    for file in published:
        assert "prompts.txt, line " in file.read_text(), file.name
    published += [file for file in (store / "private" / "onnx").rglob("*") if file.is_file()]
    leaks = re.compile("|".join([SECRET, "lives at", str(tmp_path.parents[1]), str(Path(gate.__file__).parents[1])]))
    assert [file.name for file in published if leaks.search(file.read_text(errors="replace"))] == []
    for shown in (failing.output, (project / "reports" / "index.html").read_text()):
        assert (SECRET in shown, re.search("[\ufdd0-\ufdd2]", shown)) == (True, None)
