"""Small modules of a user's own, sound and unsound. Each function is one that `module` could name."""

import numpy as np
import torch
from torch import nn

ROWS = 48
DYNAMIC = (("events", 1), ("mask", 1))


def samples():
    """float64, as numpy makes it, beside integers and booleans."""
    chance = np.random.default_rng(0)
    return {
        "numbers": chance.normal(size=(ROWS, 20)),
        "plan": chance.integers(0, 10, ROWS),
        "events": chance.normal(size=(ROWS, 6, 16)).astype(np.float32),
        "mask": np.arange(6) < chance.integers(1, 7, (ROWS, 1)),
    }


class Churn(nn.Module):
    def __init__(self):
        super().__init__()
        self.plan = nn.Embedding(10, 16)
        self.events = nn.Linear(16, 32)
        self.dropout = nn.Dropout(0.2)
        self.hidden = nn.Linear(20 + 16 + 32, 64)
        self.head = nn.Linear(64, 4)

    def pooled(self, events, mask):
        return (events * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, numbers, plan, events, mask):
        joined = torch.cat([numbers, self.plan(plan), self.pooled(self.events(events).tanh(), mask)], -1)
        scores = self.head(self.hidden(self.dropout(joined)).relu())
        return {"logits": scores[:, :3], "price": 5e4 + 1e4 * scores[:, 3], "label": scores[:, :3].argmax(-1)}


class BranchesOnValues(Churn):
    def pooled(self, events, mask):
        if events[0, 0, 0] > 0:
            mask = torch.ones_like(mask) | mask
        return super().pooled(events, mask)


class BranchesOnLength(Churn):
    def pooled(self, events, mask):
        if events.shape[1] > 2000:
            events = events / 2
        return super().pooled(events, mask)


class TakesAShortCut(Churn):
    def pooled(self, events, mask):
        if events.shape[1] > 1:
            events = events.flip(1).flip(1)
        return super().pooled(events, mask)


class FixesLength(Churn):
    def pooled(self, events, mask):
        return (events * mask[..., None]).sum(1) / int(events.shape[1])


class Standardised(nn.Conv1d):
    """As in BiT, the kernel that is used is not the one that is stored. An exporter folds it."""

    def forward(self, values):
        centred = self.weight - self.weight.mean((1, 2), keepdim=True)
        return self._conv_forward(values, centred / centred.std((1, 2), keepdim=True) / 8, self.bias)


class Folded(Churn):
    def __init__(self):
        super().__init__()
        self.smooth = Standardised(32, 32, 3, padding=1)
        self.hidden = nn.utils.parametrizations.weight_norm(self.hidden)
        self.hidden.parametrizations.weight.original0.data *= 1.1

    def pooled(self, events, mask):
        return super().pooled(self.smooth(events.transpose(1, 2)).transpose(1, 2), mask)


class Recurrent(Churn):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def pooled(self, events, mask):
        return super().pooled(self.lstm(events)[0], mask)


class Noisy(Churn):
    def pooled(self, events, mask):
        return nn.functional.dropout(super().pooled(events, mask))


class Selects(Churn):
    def forward(self, numbers, plan, events, mask):
        return events[mask]


def seeded(kind):
    torch.manual_seed(0)
    return kind().eval()


def churn():
    return seeded(Churn)


def retrained():
    module = churn()
    module.head.bias.data[3] += 0.1
    return module


def in_training():
    return churn().train()


def untrained():
    return Churn().eval()


def state_dict():
    return churn().state_dict()


def branches_on_values():
    return seeded(BranchesOnValues)


def branches_on_length():
    return seeded(BranchesOnLength)


def takes_a_short_cut():
    return seeded(TakesAShortCut)


def fixes_length():
    return seeded(FixesLength)


def folded():
    return seeded(Folded)


def recurrent():
    return seeded(Recurrent)


def noisy():
    return seeded(Noisy)


def selects():
    return seeded(Selects)
