"""False alarms and catches of `test_no_score_drop`, over real fine-tunes of MiniLM on a labelled CSV.

    python -m benchmarks.retrains questions.csv

The file needs the columns `text` and `label`, and at least 4,500 rows. A harmless retrain differs from the baseline
only in its seed. A harmful one is the same training, stopped early. Each is judged by the check's own rule with no
budgets, on 2,000 held-out rows and on each tenth of them.
"""

import argparse
import csv
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from exportgate.core.arrays import Array
from exportgate.judge.score_drop import Candidate, ScoreComparison
from exportgate.judge.upgrade.retrain_score import DEFAULT_MAX_SCORE_DROP
from exportgate.models.graph.recording import class_logits
from exportgate.pipelines.facts import Facts, Parameters, Samples
from exportgate.pipelines.gold import Classes
from exportgate.pipelines.items import TextItem
from exportgate.tasks.graders.classes import ClassGrader

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT = 2000
SMALL_SAMPLE = 200
STEPS = 100
BATCH = 32
# The steps after which a training is also judged, as a harmful retrain.
EARLY_STOPS = (30, 40, 50, 60, 70)
# The edges of the ranges of lost accuracy for which catches are counted.
LOSSES = (0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12, 1)
Row = tuple[str, str]


class FineTunes:
    """Trains on some rows, and keeps the logits of each training on the others."""

    def __init__(self, rows: Sequence[Row], work: Path) -> None:
        self.held_out, self.training = rows[:HELD_OUT], rows[HELD_OUT:]
        self.labels = sorted({label for _, label in rows})
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.work = work

    def logits(self, seed: int, stops: Sequence[int]) -> dict[int, Array]:
        """Return the held-out logits after each of some steps. The last checkpoints of two seeds are saved whole."""
        file = self.work / f"{seed}.npz"
        if not file.exists():
            found = {}
            for step, model in enumerate(self._train(seed), 1):
                if step in stops:
                    found[str(step)] = self._predict(model)
                if step in stops and seed < 2:
                    model.save_pretrained(self.work / f"seed{seed}-step{step}")
                    self.tokenizer.save_pretrained(self.work / f"seed{seed}-step{step}")
            np.savez(file, **found)
        with np.load(file) as stored:
            return {int(step): stored[step] for step in stored}

    def _train(self, seed: int) -> Iterator[transformers.PreTrainedModel]:
        torch.manual_seed(seed)
        id2label = dict(enumerate(self.labels))
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, id2label=id2label)
        model.get_input_embeddings().requires_grad_(False)
        optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4)
        schedule = transformers.get_linear_schedule_with_warmup(optimiser, STEPS // 10, STEPS)
        chance = random.Random(seed)
        # Rows of about one length go together, which saves most of the padding.
        rows = sorted(chance.sample(self.training, len(self.training)), key=lambda row: len(row[0]) // 20)
        batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
        chance.shuffle(batches)
        for step in range(STEPS):
            texts, labels = zip(*batches[step % len(batches)], strict=True)
            wanted = torch.tensor([self.labels.index(label) for label in labels])
            model.train()(**self.tokenizer(texts, padding=True, return_tensors="pt"), labels=wanted).loss.backward()
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
            yield model

    @torch.no_grad()
    def _predict(self, model: transformers.PreTrainedModel) -> Array:
        logits = np.zeros((HELD_OUT, len(self.labels)), np.float32)
        by_length = np.argsort([len(text) for text, _ in self.held_out])
        for indices in np.array_split(by_length, HELD_OUT // BATCH):
            batch = self.tokenizer([self.held_out[index][0] for index in indices], padding=True, return_tensors="pt")
            logits[indices] = model.eval()(**batch).logits.numpy()
        return logits

    def accuracy(self, logits: Array) -> float:
        return float(
            np.mean(
                [self.labels[best] == label for best, (_, label) in zip(logits.argmax(1), self.held_out, strict=True)]
            )
        )

    def verdicts(self, before: Array, after: Array, size: int) -> Counter[str]:
        """Return how often the check passes, fails or cannot tell, over the held-out rows in samples of this size."""
        items = tuple(TextItem(text, ()) for text, _ in self.held_out)
        samples = Samples((), items, (), (), gold=tuple(Classes((label,)) for _, label in self.held_out))
        grader = ClassGrader(Facts(samples, Parameters(0, 0, 0, ()), labels=tuple(self.labels)))
        found = Counter[str]()
        for start in range(0, HELD_OUT, size):
            sides = []
            for name, logits in (("baseline", before), ("retrain", after)):
                answers = {row: class_logits("logits", logits[row : row + 1], 1) for row in range(start, start + size)}
                sides.append(Candidate(name, name, grader.predict(answers)))
            evidence = ScoreComparison.of(grader, *sides).judge({}, DEFAULT_MAX_SCORE_DROP)
            if evidence.problems:
                found["failed"] += 1
            else:
                found["inconclusive" if evidence.doubts else "passed"] += 1
        return found


def table_row(name: str, tunes: FineTunes, baseline: Array, retrains: Sequence[Array]) -> str:
    cells = [name, str(len(retrains))]
    for size in (SMALL_SAMPLE, HELD_OUT):
        found = sum((tunes.verdicts(baseline, retrain, size) for retrain in retrains), Counter[str]())
        cells.append(f"{found['failed']} of {found.total()} ({found['inconclusive']})")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--retrains", type=int, default=20)
    parser.add_argument("--stopped", type=int, default=8, help="how many of them are also stopped early")
    parser.add_argument("--work", type=Path, default=Path("build/retrains"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with options.file.open(encoding="utf-8", newline="") as file:
        rows = list({row["text"]: row["label"] for row in csv.DictReader(file)}.items())
    tunes = FineTunes(random.Random(0).sample(rows, len(rows)), options.work)
    with (options.work / "held-out.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *tunes.held_out])

    baseline = tunes.logits(0, [STEPS])[STEPS]
    harmless = []
    stopped = []
    for seed in range(1, options.retrains + 1):
        by_step = tunes.logits(seed, [*EARLY_STOPS, STEPS] if seed <= options.stopped else [STEPS])
        harmless.append(by_step.pop(STEPS))
        stopped += by_step.values()
    accuracies = sorted(map(tunes.accuracy, harmless))
    of_seeds = f"{accuracies[0]:.3f} to {accuracies[-1]:.3f}"
    print(f"The baseline's accuracy is {tunes.accuracy(baseline):.3f}, and that of other seeds {of_seeds}.")
    print(f"| Retrain | Models | Failed on {SMALL_SAMPLE} rows (inconclusive) | On {HELD_OUT:,} |\n|---|---|---|---|")
    print(table_row("Another seed", tunes, baseline, harmless))
    losses = [tunes.accuracy(baseline) - tunes.accuracy(each) for each in stopped]
    for least, most in itertools.pairwise(LOSSES):
        in_range = [each for each, loss in zip(stopped, losses, strict=True) if least < loss <= most]
        if in_range:
            print(table_row(f"Stopped early, and loses {least:g} to {most:g}", tunes, baseline, in_range))


if __name__ == "__main__":
    main()
