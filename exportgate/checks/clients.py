"""The assertions about a folder in its clients. Every client is asked, and each fault says whose it is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from exportgate.checks.served_answers import (
    ENGINE,
    PRECISION,
    PREPROCESSING,
    STOP_TOKENS,
    TEMPLATE,
    TOKENIZER,
    Difference,
    ServedAnswers,
)
from exportgate.checks.served_features import image_measures, sound_measures
from exportgate.core.errors import GateError, NotApplicable
from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.models.base import Features, Reply
from exportgate.models.clients.base import Client, in_common
from exportgate.models.clients.interpreters import releases
from exportgate.probes.probe_maker import is_affordable
from exportgate.probes.queries import Case
from exportgate.run.clients import Raised, Said, Transcript
from exportgate.run.original import Original
from exportgate.run.run import CellRun

Part = Callable[[Transcript], Said]
_SHOWN = 6


class InClients:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence, self._answers = run, evidence, ServedAnswers(run)
        self._problems: list[str] = []
        self._absent: list[str] = []
        self._notes: list[str] = []

    def assert_loads(self) -> None:
        for client in self._suited():
            self._evidence.compared += 1
            if isinstance(found := self._run.clients.transcript(client), Raised):
                self._problems.append(f"{client.name} cannot load it: {found.message}")
        self._conclude()

    def assert_same_inputs(self) -> None:
        for client, transcript in self._loaded():
            tokens, features = self._rows(client, transcript.tokens), self._rows(client, transcript.features)
            self._evidence.compared += len(tokens) + len(features)
            found = [(case, self._in_tokens(case, ids)) for case, ids in tokens]
            found += [(case, self._in_features(case, served)) for case, served in features]
            self._report(client, found)
        self._conclude()

    def assert_same_answers(self, part: Part, like: Sequence[str] = ()) -> None:
        """The graph is tried on the groups of probes that are `like` this part, before the engine is blamed."""
        facts = self._run.model.source.facts
        switch = facts.decoder.recomputes_past if facts.decoder else None
        if switch and not is_affordable(facts, switch):
            self._evidence.not_checked.append(f"a client's reply across the RoPE switch at {switch}")
        for client, transcript in self._loaded():
            found = self._differences(client, transcript, part)
            if any(each and each.whose == ENGINE for _, each in found):
                self._answers.require_sound_graph_on(like)
            self._report(client, found)
        self._conclude()

    def assert_same_stops(self) -> None:
        if not self._run.model.source.task.pipeline.decoder:
            raise NotApplicable("it generates nothing")
        wanted = sorted(self._run.clients.original(Original.stop_ids, key="stop ids"))
        for client, transcript in self._loaded():
            if not isinstance(ids := transcript.stop_ids, Raised):
                self._evidence.compared += 1
                if wanted and {*ids} != {*wanted}:
                    what = f"it ends a reply at ids {sorted(ids)}, and the source at {wanted}"
                    self._problems.append(f"{client.name}: the fault is in the {STOP_TOKENS}: {what}.")
                    continue
            found = self._differences(client, transcript, lambda each: each.alone)
            self._report(client, [(case, each) for case, each in found if each and each.whose == STOP_TOKENS])
        self._conclude()

    def _suited(self) -> list[Client]:
        """A client that is missing raises."""
        cell, task = self._run.cell, self._run.model.source.task.name
        clients = [client for client in cell.clients if not client.tasks or task in client.tasks]
        if idle := [client.name for client in cell.clients if client not in clients]:
            self._absent.append(f"{', '.join(idle)} does not serve the task {task}")
            if {*idle} & self._run.run_config.needed_clients.get(cell.model.name, set()):
                raise GateError(f"{self._absent[-1]}, and no other model has it. Remove that client.")
        self._evidence.details["clients"] = {client.name: releases(client) for client in clients}
        return clients

    def _loaded(self) -> Iterator[tuple[Client, Transcript]]:
        for client in self._suited():
            if isinstance(found := self._run.clients.transcript(client), Raised):
                self._problems.append(f"{client.name} cannot load it: {found.message}")
            else:
                yield client, found

    def _rows(self, client: Client, said: Said) -> list[tuple[Case, Any]]:
        if not isinstance(said, Raised):
            return said
        (self._absent if said.absent else self._problems).append(f"{client.name}: {said.message}")
        return []

    def _differences(self, client: Client, transcript: Transcript, part: Part) -> list[tuple[Case, Difference | None]]:
        tokens = dict(() if isinstance(transcript.tokens, Raised) else transcript.tokens)
        features = dict(() if isinstance(transcript.features, Raised) else transcript.features)
        found: list[tuple[Case, Difference | None]] = []
        for row, (case, answer) in enumerate(self._rows(client, part(transcript))):
            if case in tokens and (misread := self._in_tokens(case, tokens[case])):
                found.append((case, misread))
                continue
            if case in tokens and not self._is_as_transformers_reads_it(case, tokens[case]):
                part_left = f"{client.name}'s answer to an input that the source tokenizes in two ways"
                self._evidence.not_checked.append(part_left)
                continue
            served = features.get(case, ())
            if case in features and (misread := self._in_features(case, served)):
                found.append((case, misread))
                continue
            compared, difference = self._judge(case, answer, served)
            self._evidence.compared += compared
            found.append((case, difference and self._explained(client, difference, part, row, served)))
        return found

    def _judge(self, case: Case, answer: Any, features: Sequence[Features]) -> tuple[int, Difference | None]:
        if isinstance(answer, Reply):
            return self._answers.reply(case, answer, features)
        return self._answers.outputs(case, answer, features)

    def _explained(
        self, client: Client, found: Difference, part: Part, row: int, features: Sequence[Features]
    ) -> Difference | None:
        """Return the difference with its cause, or None if it is slight and goes away with the rounding off."""
        if client.server.rounds and (found.whose == ENGINE or found.slight):
            exact = self._run.clients.transcript(client, exact=True)
            rows = [] if isinstance(exact, Raised) or isinstance(said := part(exact), Raised) else said
            remaining = self._judge(*rows[row], features)[1] if rows else found
            if remaining is None:
                self._evidence.record(rounded_apart=self._evidence.metrics.get("rounded_apart", 0) + 1)
                if found.slight:
                    self._notes.append(f"{client.name} answers as the source does only with its rounding off")
                    return None
                cure = "With its rounding off it is right. Set that in the model's rt_info, or when you load it"
                return Difference(PRECISION, f"{found.what}. {cure}")
            # What is left with the rounding off is the fault, and the first difference may be only rounding.
            found = remaining
        if found.whose == ENGINE:
            return replace(found, what=f"{found.what}. Look at its settings, and at how it pads and keeps its cache")
        return found

    def _is_as_transformers_reads_it(self, case: Case, ids: Sequence[int]) -> bool:
        return bool(self._run.clients.original(Original.tokens, case.query, key=(case, "tokens")) == list(ids))

    def _in_tokens(self, case: Case, ids: Sequence[int]) -> Difference | None:
        original = self._run.clients.original
        if (wanted := original(Original.tokens, case.query, key=(case, "tokens"))) == list(ids):
            return None
        # Where the source disagrees with itself, either encoding is right. `test_tokenizer` says so.
        if original(Original.tokens_by_file, case.query, key=(case, "tokens by file")) == list(ids):
            return None
        ours, theirs = (original(Original.words, each) for each in (ids, wanted))
        templated = case.query.chat or case.query.images
        whose = TEMPLATE if templated and "".join(ours) != "".join(theirs) else TOKENIZER
        at = in_common(ids, wanted)
        span = slice(at, at + _SHOWN)
        return Difference(
            whose,
            f"from token {at + 1} it has {ours[span]} {list(ids[span])}, and the source {theirs[span]} {wanted[span]}",
        )

    def _in_features(self, case: Case, served: Sequence[Features]) -> Difference | None:
        original, wanted = self._run.clients.original, len(case.query.images) or 1
        if len(served) != wanted:
            return Difference(PREPROCESSING, f"it makes {len(served)} inputs for the model, and the source {wanted}")
        for features, expected in zip(served, original(Original.expected_features, case.query, served), strict=True):
            if features.values.shape != expected.shape:
                shapes = f"{list(features.values.shape)}, and the source's {list(expected.shape)}"
                return Difference(PREPROCESSING, f"its {features.name} have shape {shapes}")
            if case.query.images:
                measures = image_measures(features, expected, original(Original.pixel_level, key="pixel level"))
            else:
                measures = sound_measures(features, expected)
            self._evidence.add(0, {measure.metric: measure.value for measure in measures}, measures)
            if over := [measure for measure in measures if not measure.holds]:
                return Difference(PREPROCESSING, f"its {features.name} differ from the source's: {over[0]}")
            if features.resized_to:
                self._notes.append("the engine resizes some images to a pixel more or less than the source does")
        return None

    def _report(self, client: Client, found: Sequence[tuple[Case, Difference | None]]) -> None:
        """The first of each kind. A tokenizer that is wrong on plain text explains a chat too."""
        firsts = {each.whose: (case, each) for case, each in reversed(found) if each}
        for case, each in firsts.values():
            if each.whose != TEMPLATE or TOKENIZER not in firsts:
                # What differs may spell out the input, or a reply to it.
                what = private(each.what, instead="it differs from the source") if case.is_own else each.what
                self._problems.append(f"{client.name}: the fault is in the {each.whose}. On {case.label}, {what}.")

    def _conclude(self) -> None:
        if self._problems:
            raise AssertionError("\n".join(self._problems))
        if self._absent and not self._evidence.compared:
            raise NotApplicable("; ".join(self._absent))
        if notes := dict.fromkeys([*self._absent, *self._notes]):
            self._evidence.details["note"] = "; ".join(notes)
