"""The reference's answers in a recording: how they are cut down to fit one file, and how they are read back.

Each answer has a file, which is named by its request. A causal model's answers to plain rows of tokens have none: they
are cut from the logits of a few sequences, so a probe that is padded or batched in any other way is answered too.
"""

import bisect
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.core.precision import EXACT
from exportgate.metrics.answer import Answer
from exportgate.metrics.top_tokens import TopTokens
from exportgate.models.graph import recording as cutting
from exportgate.models.pytorch.shared_passes import can_share_passes, longest_sequences
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import Row, real
from exportgate.plan.planning import StoredRequest
from exportgate.plan.probe_requests import Feed
from exportgate.plan.sides import REFERENCE
from exportgate.run.answer_files import load_result, save_result
from exportgate.sources.recording_file import DAMAGE, damaged

_SEQUENCES = "sequences.npz"
# Beside the file of a generated answer that has no whole logits: its likeliest tokens.
_TOP_TOKENS = ".top.npz"


class RecordedAnswers:
    """The answers in an unpacked recording. It stands where `StoredAnswers` would, and nothing can be added to it."""

    def __init__(self, file: Path, folder: Path, facts: Facts) -> None:
        """`folder` has the answers, and `file` is the recording that they came from."""
        self._file = file
        self._folder = folder
        self._facts = facts
        self._paths: dict[StoredRequest, Path] = {}
        # The recording's own entry in the store is among its model's needs.
        self.needs: list[str] = []

    def has(self, request: StoredRequest) -> bool:
        """Return whether it answers a request. It has no twin's answers."""
        if request.side != REFERENCE:
            return False
        return self._path(request).exists() or self._sequences_of(request) is not None

    def read(self, request: StoredRequest) -> Any:
        """Return an answer, which may have whole logits at fewer positions than its probe keeps."""
        if not self.has(request):
            raise KeyError(request)
        path = self._path(request)
        try:
            if not path.exists():
                return self._cut_from_sequences(request)
            result = load_result(request, path)
            top_tokens = path.with_suffix(_TOP_TOKENS)
            return _with_filled_logits(result, TopTokens.load(top_tokens)) if top_tokens.exists() else result
        except DAMAGE as error:
            raise damaged(self._file, error) from None

    def _path(self, request: StoredRequest) -> Path:
        if request not in self._paths:
            self._paths[request] = self._folder / _file_name(request)
        return self._paths[request]

    @cached_property
    def _sequences(self) -> dict[Row, Array]:
        """The sketch at each position of each sequence, in the order of their tokens."""
        if not (self._folder / _SEQUENCES).exists():
            return {}
        try:
            with np.load(self._folder / _SEQUENCES) as file:
                ends = np.cumsum(file["lengths"])[:-1]
                rows = [tuple(tokens.tolist()) for tokens in np.split(file["tokens"], ends)]
                return dict(zip(rows, np.split(file["sketches"], ends), strict=True))
        except DAMAGE as error:
            raise damaged(self._file, error) from None

    def _sequences_of(self, request: StoredRequest) -> list[Row] | None:
        """Return a sequence that begins with each of a probe's rows, or None if some row has none."""
        if not _is_from_sequences(self._facts, request):
            return None
        assert request.probe.plan
        sequences = list(self._sequences)
        found = []
        for row in map(real, request.probe.plan.rows):
            index = bisect.bisect_left(sequences, row)
            if index == len(sequences) or sequences[index][: len(row)] != row:
                return None
            found.append(sequences[index])
        return found

    def _cut_from_sequences(self, request: StoredRequest) -> Answer:
        plan, decoder, sequences = request.probe.plan, self._facts.decoder, self._sequences_of(request)
        assert plan
        assert decoder
        assert sequences
        rows = zip(plan.rows, sequences, strict=True)
        sketches = np.concatenate([self._sequences[sequence][: len(real(row))] for row, sequence in rows])
        answer = cutting.at_real_positions(plan, sketches, np.zeros((0, decoder.vocabulary), np.float32))
        return replace(answer, kept=answer.kept[:0], labels=answer.labels[:0])


def write_answers(
    folder: Path, facts: Facts, results: Iterable[tuple[StoredRequest, Any]], whole_logits: Mapping[Probe, int | None]
) -> None:
    """Write the source's answers into a folder, for `RecordedAnswers` to read.

    `whole_logits` says at how many positions some probes keep theirs, where None is at all. Others keep none.
    """
    sketches: dict[Row, Array] = {}
    for request, result in results:
        path = folder / _file_name(request)
        if not isinstance(result, Answer):
            save_result(result, path)
        elif request.probe in whole_logits:
            result.thinned(whole_logits[request.probe]).save(path)
        elif _is_from_sequences(facts, request):
            sketches |= _sketches_by_row(request.probe, result)
        elif result.logits.shape[1] <= result.sketch.shape[1]:
            result.save(path)
        elif len(result.tokens):
            TopTokens.of(result.labels, result.logits).save(path.with_suffix(_TOP_TOKENS))
            replace(result, logits=result.logits[:0]).save(path)
        else:
            result.thinned(0).save(path)

    if sequences := sorted(set(longest_sequences(sketches).values())):
        arrays = {
            "lengths": np.array([len(sequence) for sequence in sequences]),
            "tokens": np.concatenate(sequences),
            "sketches": np.concatenate([sketches[sequence] for sequence in sequences]),
        }
        save_result(arrays, folder / _SEQUENCES)


def _is_from_sequences(facts: Facts, request: StoredRequest) -> bool:
    return isinstance(request, Feed) and can_share_passes(facts, request.probe, EXACT)


def _sketches_by_row(probe: Probe, answer: Answer) -> dict[Row, Array]:
    assert probe.plan
    return {real(row): answer.sketch[answer.where[:, 0] == number] for number, row in enumerate(probe.plan.rows)}


def _with_filled_logits(answer: Answer, top: TopTokens) -> Answer:
    """Return a generated answer with whole logits, of which the likeliest are exact.

    Each of the others is a copy of one in the sketch. That keeps their median and their size, which judge a near-tie.
    """
    width = answer.logits.shape[1]
    nearest_in_sketch = np.arange(width) * answer.sketch.shape[1] // width
    logits = np.minimum(answer.sketch[:, nearest_in_sketch], top.logits[:, -1:])
    np.put_along_axis(logits, top.ids, top.logits, axis=1)
    return replace(answer, logits=logits)


def _file_name(request: StoredRequest) -> str:
    probe = replace(request.probe, name="", label="", origin="", tampering=None)
    return f"{value_digest(_without_defaults(probe))}.{type(request).__name__.lower()}.npz"


def _without_defaults(value: Any) -> object:
    """Return a value as JSON with no field that has its default, so that a field added later renames no file."""
    if isinstance(value, tuple):
        return [_without_defaults(each) for each in value]
    if not is_dataclass(value):
        return value
    found = {field.name: (getattr(value, field.name), field.default) for field in fields(value)}
    return {
        name: _without_defaults(own) for name, (own, default) in found.items() if default is MISSING or own != default
    }
