"""A small classifier of support tickets, with labelled rows and some retrains of it."""

import copy
import csv
import itertools
import re

import torch
import transformers

from exportgate.samples import texts

CUES = {
    "access": ["locked", "password", "badge"],
    "money": ["refund", "invoice", "fee"],
    "post": ["parcel", "van", "box"],
}
OPENINGS = ["hello", "again", "please", "urgent", "sorry", "today"]
# Sorted by label, as an export from a database often is. The last class is the smallest.
ROWS = [
    (f"{first} {cue} {second}", label)
    for label, cues in CUES.items()
    for cue in cues
    for first, second in itertools.permutations(OPENINGS[: 3 if label == "post" else 5], 2)
]


def write_rows(file, rows=ROWS, header=("text", "label")):
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows([header, *(row[: len(header)] for row in rows)])


def write_versions(folder):
    """Write `first`; `confident`, which has the same answers; and `forgetful`, which never says "post"."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *OPENINGS, *itertools.chain(*CUES.values())]
    # With every word unknown, the built-in sentences would all get one answer.
    words += [word for word in dict.fromkeys(re.findall("[a-z]+", " ".join(texts.SENTENCES))) if word not in words]
    tokenizer = transformers.BertTokenizer(vocab={word: id for id, word in enumerate(words)}, model_max_length=32)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), **sizes, max_position_embeddings=32, id2label=dict(enumerate(CUES))
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config)
    batch = tokenizer([text for text, _ in ROWS], return_tensors="pt")
    wanted = torch.tensor([list(CUES).index(label) for _, label in ROWS])
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(80):
        optimiser.zero_grad()
        model(**batch, labels=wanted).loss.backward()
        optimiser.step()

    versions = {name: copy.deepcopy(model) for name in ("first", "confident", "forgetful")}
    versions["confident"].classifier.weight.data *= 2
    versions["forgetful"].classifier.bias.data[-1] = -99
    for name, version in versions.items():
        version.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder
