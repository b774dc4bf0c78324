"""Races `gguf-auto` against llama-quantize with an importance matrix, at the same size.

    python -m benchmarks.gguf_race HuggingFaceTB/SmolLM2-135M-Instruct --programs DIR

DIR holds llama.cpp's own llama-imatrix and llama-quantize, as conda-forge's `llama.cpp` has them. Both
sides calibrate on our built-in text. They are scored on the language reference that comes with Python, which is English
technical prose that neither has seen, and timed, in the engine that `exportgate setup` built, with its defaults.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from exportgate.core import hardware
from exportgate.llamacpp.engine import Batch, ContextOptions, EngineContext, EngineModel
from exportgate.samples import calibration_texts
from tests import gate

TYPES = ("Q4_K_M", "Q4_0")
_ROWS = 12
_TOKENS = 512
_TIMED_TOKENS = 64
_TIMED_ROUNDS = 9


def export(source, work, targets, tables=""):
    """Return the file of each target."""
    gate.write_matrix(work, f'{tables}\n[models.raced]\nsource = "{source}"\ntargets = {json.dumps(targets)}\n')
    outcome = gate.run(work, "-k", "test_signature")
    if outcome.code:
        raise SystemExit(outcome.output)
    return [work / outcome.cells[f"raced/{target}"]["artifact"]["path"] / "model.gguf" for target in targets]


def their_files(programs, in_f32, work):
    """Return llama-quantize's file of each type."""
    text, imatrix = work / "calibration.txt", work / "imatrix.gguf"
    kinds = (calibration_texts.TECHNICAL, calibration_texts.EVERYDAY, calibration_texts.CODE)
    dialogues = ["\n".join(turns) for turns in calibration_texts.DIALOGUES]
    passages = [*(passage for kind in kinds for passage in kind), *calibration_texts.LANGUAGES, *dialogues]
    text.write_text("\n\n".join(passages), encoding="utf-8")
    if not imatrix.exists():
        run(programs / "llama-imatrix", "-m", in_f32, "-f", text, "-o", imatrix, "--no-ppl", "-t", hardware.cores())
    files = [work / f"theirs-{name}.gguf" for name in TYPES]
    for name, file in zip(TYPES, files, strict=True):
        if not file.exists():
            run(programs / "llama-quantize", "--imatrix", imatrix, in_f32, file, name)
    return files


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def held_out_rows(tokenizer):
    """Return rows from all over the text."""
    text = " ".join(" ".join(topic.split()) for _, topic in sorted(topics.items()))
    ids = tokenizer(text, verbose=False)["input_ids"]
    starts = np.linspace(0, len(ids) - _TOKENS, _ROWS).astype(int)
    return [ids[start : start + _TOKENS] for start in starts]


@torch.no_grad()
def kl_by_row(source, files):
    """Return each file's mean KL from the source on each row, as [files, rows]."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    options = ContextOptions(hardware.cores(), exact=False)
    contexts = [EngineContext(EngineModel(file), options, _TOKENS, sequences=1) for file in files]
    by_row = []
    for row in held_out_rows(transformers.AutoTokenizer.from_pretrained(source)):
        expected = reference(torch.tensor([row])).logits[0].log_softmax(-1)
        by_row.append([mean_kl(expected, context, row) for context in contexts])
    return np.array(by_row).T


def mean_kl(expected, context, row):
    context.clear()
    context.decode(Batch(np.array(row), np.arange(len(row)), np.zeros(len(row)), np.ones(len(row))))
    logits = torch.from_numpy(np.stack([context.logits(index) for index in range(len(row))]))
    return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())


def tokens_per_second(files):
    """Return each file's speed of decoding: the median of rounds in which the files take turns."""
    options = ContextOptions(hardware.cores(), exact=False, serving=True)
    contexts = [EngineContext(EngineModel(file), options, _TOKENS, sequences=1) for file in files]
    rounds = [[_TIMED_TOKENS / seconds_to_decode(context) for context in contexts] for _ in range(_TIMED_ROUNDS)]
    return np.median(rounds, axis=0)


def seconds_to_decode(context):
    context.clear()
    start = time.perf_counter()
    for position in range(_TIMED_TOKENS):
        context.decode(Batch(np.array([100 + position]), np.array([position]), np.zeros(1), np.ones(1)))
        context.logits(0)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("build/gguf-race"))
    options = parser.parse_args()
    work = options.work.resolve() / options.source.rpartition("/")[2]

    (in_f32,) = export(options.source, work, ["gguf"])
    theirs = their_files(options.programs, in_f32, work)
    names = [f"auto-{name.lower()}" for name in TYPES]
    tables = [
        f'[targets.{name}]\nbase = "gguf-auto"\nsize_mb = {file.stat().st_size / 1e6}'
        for name, file in zip(names, theirs, strict=True)
    ]
    ours = export(options.source, work, names, "\n".join(tables))

    files = [file for pair in zip(theirs, ours, strict=True) for file in pair]
    kl = kl_by_row(options.source, files)
    speeds = tokens_per_second(files)
    print("| Size of | Their MB | Our MB | Their KL | Our KL | Less KL | Their tokens/s | Our tokens/s |")
    print("|---" * 8 + "|")
    for number, name in enumerate(TYPES):
        pair = slice(2 * number, 2 * number + 2)
        sizes = [f"{file.stat().st_size / 1e6:.1f}" for file in files[pair]]
        their_kl, our_kl = kl[pair].mean(axis=1)
        cells = [name, *sizes, f"{their_kl:.4f}", f"{our_kl:.4f}", f"{1 - our_kl / their_kl:.0%}"]
        print("| " + " | ".join([*cells, *(f"{speed:.0f}" for speed in speeds[pair])]) + " |")


if __name__ == "__main__":
    main()
