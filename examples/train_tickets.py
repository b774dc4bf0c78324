"""Fine-tunes a small classifier of support tickets into checkpoints/tickets, and writes eval.csv to score it on.

With --without=CLASS, that class is missing from the training data, as after a bad filter.
"""

import argparse
import csv
import itertools
import random
from pathlib import Path

import torch
import transformers

BASE = "sentence-transformers/all-MiniLM-L6-v2"
COMPLAINTS = {
    "account": ["I cannot log in", "my password is refused", "my profile has gone", "I am locked out"],
    "billing": ["I was charged twice", "the invoice is wrong", "my refund is late", "the fee has gone up"],
    "shipping": ["my parcel is lost", "the courier never came", "the box was crushed", "tracking shows nothing"],
}
OPENINGS = ["Hello,", "Help:", "Once again,", "Sorry, but", "Since Monday"]
ENDINGS = ["and I need it sorted.", "so please look.", "and nobody answers.", "as I told you."]
EPOCHS = 4
BATCH = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--without", choices=COMPLAINTS)
missing_class = parser.parse_args().without

rows = []
for label, complaints in COMPLAINTS.items():
    rows += [(" ".join(parts), label) for parts in itertools.product(OPENINGS, complaints, ENDINGS)]
random.Random(0).shuffle(rows)
held_out = rows[::2]
training = [(text, label) for text, label in rows[1::2] if label != missing_class]
with Path("eval.csv").open("w", newline="") as file:
    csv.writer(file).writerows([("text", "label"), *held_out])

torch.manual_seed(0)
labels = list(COMPLAINTS)
tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
model = transformers.AutoModelForSequenceClassification.from_pretrained(BASE, id2label=dict(enumerate(labels)))
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(EPOCHS):
    for start in range(0, len(training), BATCH):
        batch = training[start : start + BATCH]
        inputs = tokenizer([text for text, _ in batch], padding=True, return_tensors="pt")
        wanted = torch.tensor([labels.index(label) for _, label in batch])
        optimiser.zero_grad()
        model(**inputs, labels=wanted).loss.backward()
        optimiser.step()

model.save_pretrained("checkpoints/tickets")
tokenizer.save_pretrained("checkpoints/tickets")
