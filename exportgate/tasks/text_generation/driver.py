"""Runs whole probes. The reference and every artifact go through the same loop."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.parity.answer import Answer
from exportgate.runtimes.base import Session
from exportgate.tasks import Taps
from exportgate.tasks.text_generation.probe import PAD, Probe
from exportgate.tasks.text_generation.stepper import Decoding, Stepper
from exportgate.tasks.text_generation.wiring import Wiring
from exportgate.timing.workload import Workload

_SKETCH_COLUMNS = 512


@dataclass(frozen=True)
class Driver:
    sessions: Mapping[str, Session]
    wiring: Wiring
    facts: Decoding
    taps: Taps
    # What an encoder has made for the probe's rows.
    given: Mapping[str, Any] = field(default_factory=dict)

    def replay(self, probe: Probe) -> Answer:
        if probe.generate:
            return self._generate(probe)
        tokens = np.array(probe.rows)
        where = np.argwhere(tokens != PAD)
        # Spread evenly, ending at the last position.
        kept = np.unique(np.linspace(len(where) - 1, 0, min(probe.keep, len(where))).round().astype(np.int64))
        rows, columns = where[kept].T
        sketches, whole = [], {}
        extras: dict[str, list[Array]] = {name: [] for name in probe.outputs}
        for start, outputs in self._steps(probe, self._stepper(probe)):
            logits = outputs["logits"]
            sketches.append(_sketch(logits))
            for index in np.flatnonzero((start <= columns) & (columns < start + logits.shape[1])):
                whole[int(index)] = logits[rows[index], columns[index] - start].astype(np.float32)
            for name in probe.outputs:
                extras[name].append(outputs[name].astype(np.float32))
        following = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=PAD)
        return Answer(
            where=where,
            sketch=np.concatenate(sketches, axis=1)[tokens != PAD],
            kept=kept,
            logits=np.stack([whole[index] for index in range(len(kept))]),
            labels=following[rows, columns],
            extras={
                name: _by_position(np.concatenate(parts, axis=1), tokens, following) for name, parts in extras.items()
            },
        )

    def overwritten(self, probe: Probe) -> list[str]:
        stepper = self._stepper(probe)
        held = list(self._steps(probe, stepper))[-1][1]
        copies = {name: value.copy() for name, value in held.items()}
        self.replay(probe.reworded())
        return [name for name in held if not np.array_equal(held[name], copies[name], equal_nan=True)]

    def trace(self, probe: Probe) -> dict[str, Array]:
        stepper = self._stepper(probe)
        for _ in self._steps(probe, stepper):
            pass
        mask, found = stepper.mask[:, : probe.width], {}
        last = mask[:, -probe.steps[-1] :]
        role = "decode" if "decode" in stepper.returned else "model"
        for module, value in tapped(self.sessions[role], stepper.returned[role], self.taps.get(role)):
            if value.ndim > 1 and (value.shape[:2] == last.shape or value.shape[:-1] == (last.size,)):
                found[module] = value.reshape(*last.shape, -1)[last]
        cache = stepper.cache()
        for name in sorted(cache, key=lambda name: (int(name.partition(".")[0]), name)):
            # A sliding layer may keep only its latest columns.
            value = cache[name].transpose(0, 2, 1, 3)
            if 0 < value.shape[1] <= mask.shape[1]:
                found[f"cache {name}"] = value.reshape(*value.shape[:2], -1)[mask[:, -value.shape[1] :]]
        return found

    def serve(self, workload: Workload) -> Iterator[str]:
        """It goes on past an end token, so that every request does the same work."""
        # Ids that every vocabulary has. Their meaning makes no difference to the time.
        tokens = np.tile(np.arange(workload.said or workload.prompt_tokens) % 11 + 3, (workload.batch, 1))
        for step in range(workload.new_tokens):
            if cached := step and self.wiring.limits.cache:
                tokens = tokens[:, -1:]
            if not cached:
                stepper = Stepper(self.sessions, self.wiring, self.facts, workload.batch, self.given)
            tokens = np.concatenate([tokens, stepper.step(tokens)["logits"][:, -1:].argmax(-1)], axis=1)
            yield "decode" if step else "prompt"

    def _stepper(self, probe: Probe) -> Stepper:
        return Stepper(self.sessions, self.wiring, self.facts, len(probe.rows), self.given)

    def _steps(self, probe: Probe, stepper: Stepper) -> Iterator[tuple[int, dict[str, Array]]]:
        tokens, start = np.array(probe.rows), 0
        for number, size in enumerate(probe.steps, 1):
            if probe.reorder and number == len(probe.steps):
                stepper.reorder(probe.reorder)
            yield start, stepper.step(tokens[:, start : start + size], ("logits", *probe.outputs))
            start += size

    def _generate(self, probe: Probe) -> Answer:
        stepper = self._stepper(probe)
        for _, outputs in self._steps(probe, stepper):
            scores = [outputs["logits"][0, -1].astype(np.float32)]
        tokens = [int(scores[0].argmax())]
        while len(tokens) < probe.generate and tokens[-1] not in self.wiring.stop_ids:
            if probe.cached:
                logits = stepper.step(np.array([tokens[-1:]]))["logits"]
            else:
                logits = self._stepper(probe).step(np.array([[*probe.rows[0], *tokens]]))["logits"]
            scores.append(logits[0, -1].astype(np.float32))
            tokens.append(int(scores[-1].argmax()))
        steps = np.arange(len(tokens))
        return Answer(
            where=np.stack([0 * steps, probe.width - 1 + steps], axis=1),
            sketch=_sketch(np.stack(scores)),
            kept=steps,
            logits=np.stack(scores),
            labels=np.array(tokens),
            # A last -1 says that it stopped by itself.
            tokens=np.array(tokens + [-1] * (tokens[-1] in self.wiring.stop_ids)),
        )


def tapped(session: Session, returned: Mapping[str, Any], taps: Mapping[str, str] | None) -> list[tuple[str, Array]]:
    """Each module's output. PyTorch returns them under the modules' own names."""
    names = taps or {name: name for name in returned if name.startswith("module ")}
    return [(module, session.to_host(returned[name])) for module, name in names.items() if name in returned]


def _sketch(logits: Array) -> Array:
    size = logits.shape[-1]
    sketch = logits[..., np.linspace(0, size - 1, min(size, _SKETCH_COLUMNS)).astype(np.int64)].astype(np.float32)
    # A value that is not finite must show, whichever column it is in.
    sketch[~(np.isfinite(logits.max(axis=-1)) & np.isfinite(logits.min(axis=-1)))] = np.nan
    return sketch


def _by_position(values: Array, tokens: Array, following: Array) -> Array:
    if values.ndim == 2:
        # A log-probability means nothing where no token follows.
        values = np.where(following == PAD, 0, np.pad(values, ((0, 0), (0, 1))))[..., None]
    return np.asarray(values[tokens != PAD])
