"""The claims about a folder in its clients. Every client is asked, and each fault says whose it is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from exportgate.core.errors import CannotLoad, GateError, NotApplicable
from exportgate.core.private import private
from exportgate.judge.evidence import Evidence
from exportgate.judge.serving.differences import Culprit, Difference, GraphFault
from exportgate.judge.serving.served_answers import ServedCase, require_sound_graph
from exportgate.judge.serving.served_inputs import (
    difference_in_features,
    difference_in_tokens,
    is_as_transformers_tokenizes,
)
from exportgate.judge.serving.transcripts import Part, Served, Transcript, transcribe
from exportgate.models.base import Features
from exportgate.models.clients.base import Client
from exportgate.plan.answers import Answers
from exportgate.plan.query_requests import StopIds, Tokenize
from exportgate.plan.readings import ClientReleases
from exportgate.plan.setup import ArtifactSetup
from exportgate.plan.sides import REFERENCE, ClientSide
from exportgate.probes.probe_maker import is_affordable
from exportgate.probes.queries import Case

T = TypeVar("T")
# Picks the inputs that were served alone, those of the batch, or the second turn.
PartOf = Callable[[Transcript], Part[Served]]
Differences = list[tuple[Case, Difference]]


def load_the_folder(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each client loads the artifact's folder as it is."""
    review = _Review(setup, answers)
    review.evidence.compared = len(list(review.loaded_clients()))
    return review.conclude()


def prepare_the_same_inputs(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each client's tokenizer and chat template make the source's ids, and its preprocessing the source's features."""
    review = _Review(setup, answers)
    for client, transcript in review.loaded_clients():
        tokens, features = review.said(client, transcript.tokens), review.said(client, transcript.features)
        review.evidence.compared += len(tokens) + len(features)
        answers.need(Tokenize(REFERENCE, case.query) for case in tokens)
        found = [(case, difference_in_tokens(answers, case, ids)) for case, ids in tokens.items()]
        found += [(case, review.in_features(client, case, served)) for case, served in features.items()]
        review.report(client, [(case, difference) for case, difference in found if difference])
    return review.conclude()


def answer_alone(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each client answers as the source does to one input at a time."""
    return _answer_alike(setup, answers, lambda transcript: transcript.alone, like=())


def answer_in_a_batch(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each client answers as the source does in each row of a batch that it pads itself."""
    return _answer_alike(setup, answers, lambda transcript: transcript.batch, like=("padded", "padded_decode"))


def answer_a_second_turn(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each client answers a second turn as the source does, on the cache that it kept from the first."""
    return _answer_alike(setup, answers, lambda transcript: transcript.second_turn, like=("chunks",))


def stop_alike(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each client has the source's end tokens, and ends its replies where the source does."""
    if not setup.source.task.pipeline.decoder:
        raise NotApplicable("it generates nothing")
    wanted = sorted(answers.get(StopIds(REFERENCE)))
    review = _Review(setup, answers)
    for client, transcript in review.loaded_clients():
        if transcript.stop_ids is not None:
            review.evidence.compared += 1
            if wanted and set(transcript.stop_ids) != set(wanted):
                what = f"it ends a reply at ids {sorted(transcript.stop_ids)}, and the source at {wanted}"
                review.evidence.problems.append(f"{client.name}: the fault is in the {Culprit.STOP_TOKENS}: {what}.")
                continue
        try:
            found = review.differences(client, transcript, lambda each: each.alone)
        except GraphFault as fault:
            review.evidence.merge(fault.evidence)
            break
        review.report(client, [(case, each) for case, each in found if each.culprit is Culprit.STOP_TOKENS])
    return review.conclude()


def _answer_alike(setup: ArtifactSetup, answers: Answers, part_of: PartOf, like: Sequence[str]) -> Evidence:
    """Return the evidence of each client's answers in one way of serving.

    Before an engine is blamed, the graph is tried on the groups of probes that are `like` that way.
    """
    review = _Review(setup, answers)
    facts = setup.source.facts
    switch = facts.decoder.recomputes_past if facts.decoder else None
    if switch and not is_affordable(facts, switch):
        review.evidence.not_checked.append(f"a client's reply across the RoPE switch at {switch}")
    for client, transcript in review.loaded_clients():
        try:
            found = review.differences(client, transcript, part_of)
            if any(difference.culprit is Culprit.ENGINE for _, difference in found):
                require_sound_graph(setup, answers, setup.probes.among(like))
        except GraphFault as fault:
            review.evidence.merge(fault.evidence)
            break
        review.report(client, found)
    return review.conclude()


@dataclass
class _Review:
    """Gathers what one claim finds in all of a cell's clients."""

    setup: ArtifactSetup
    answers: Answers
    evidence: Evidence = field(default_factory=Evidence)
    # The calls that a client does not have, and other remarks for the notes.
    absences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def loaded_clients(self) -> Iterator[tuple[Client, Transcript]]:
        """Yield the clients that serve the task. One that cannot load the folder is a problem."""
        for client in self._suited_clients():
            try:
                transcript = transcribe(self.setup, self.answers, ClientSide(client.name))
            except CannotLoad as error:
                self.evidence.problems.append(f"{client.name} cannot load it: {error}")
            else:
                yield client, transcript

    def said(self, client: Client, part: Part[T]) -> Mapping[Case, T]:
        """Return what a client said to one kind of call, and keep its reason if it said nothing."""
        if part.error:
            self.evidence.problems.append(f"{client.name}: {part.error}")
        if part.absence:
            self.absences.append(f"{client.name}: {part.absence}")
        return part.said

    def differences(self, client: Client, transcript: Transcript, part_of: PartOf) -> Differences:
        """Return where a client's answers are not the source's. A misread input is to blame before its answer is."""
        found = []
        for row, (case, served) in enumerate(self.said(client, part_of(transcript)).items()):
            ids, features = transcript.tokens.said.get(case), transcript.features.said.get(case)
            difference = None if ids is None else difference_in_tokens(self.answers, case, ids)
            if difference is None and ids is not None and not is_as_transformers_tokenizes(self.answers, case, ids):
                unchecked = f"{client.name}'s answer to an input that the source tokenizes in two ways"
                self.evidence.not_checked.append(unchecked)
                continue
            if difference is None and features is not None:
                difference = self.in_features(client, case, features)
            if difference is None:
                compared, difference = ServedCase(self.setup, self.answers, case, features or ()).judge(served)
                self.evidence.compared += compared
                difference = difference and self._explained(client, difference, part_of, row, features or ())
            if difference:
                found.append((case, difference))
        return found

    def in_features(self, client: Client, case: Case, served: Sequence[Features]) -> Difference | None:
        """Return how a client's features of a case's images or recording differ from the source's, if they do."""
        difference = difference_in_features(self.answers, client.name, case, served, self.evidence)
        if difference is None and any(features.resized_to for features in served):
            self.notes.append("the engine resizes some images to a pixel more or less than the source does")
        return difference

    def report(self, client: Client, found: Differences) -> None:
        """Make a problem of each culprit's first difference."""
        firsts: dict[Culprit, tuple[Case, Difference]] = {}
        for case, difference in found:
            firsts.setdefault(difference.culprit, (case, difference))
        if Culprit.TOKENIZER in firsts:
            # A tokenizer that is wrong on plain text explains a chat too.
            firsts.pop(Culprit.TEMPLATE, None)
        for culprit, (case, difference) in firsts.items():
            what = difference.what
            if case.is_own:
                # What differs may spell out the input, or a reply to it.
                what = private(what, instead="it differs from the source")
            self.evidence.problems.append(f"{client.name}: the fault is in the {culprit}. On {case.label}, {what}.")

    def conclude(self) -> Evidence:
        """Return the evidence. It raises `NotApplicable` if nothing was compared because the clients lack the calls."""
        evidence = self.evidence
        if evidence.problems:
            return evidence
        if self.absences and not evidence.compared:
            raise NotApplicable("; ".join(self.absences))
        if notes := dict.fromkeys([*self.absences, *self.notes]):
            evidence.details["note"] = "; ".join(notes)
        return evidence

    def _suited_clients(self) -> list[Client]:
        """Return the cell's clients that serve its task. It raises for one that is not installed."""
        task = self.setup.source.task.name
        suited = [client for client in self.setup.cell.clients if not client.tasks or task in client.tasks]
        if idle := [client.name for client in self.setup.cell.clients if client not in suited]:
            absence = f"{', '.join(idle)} does not serve the task {task}"
            if self.setup.needed_clients.intersection(idle):
                raise GateError(f"{absence}, and no other model has it. Remove that client.")
            self.absences.append(absence)
        releases = {client.name: self.answers.get(ClientReleases(client.name)) for client in suited}
        self.evidence.details["clients"] = releases
        return suited

    def _explained(
        self, client: Client, found: Difference, part_of: PartOf, row: int, features: Sequence[Features]
    ) -> Difference | None:
        """Return the difference with its cause, or None if it is slight and goes away with the rounding off."""
        if client.server.rounds and (found.culprit is Culprit.ENGINE or found.slight):
            remaining = self._with_rounding_off(client, found, part_of, row, features)
            if remaining is None:
                self.evidence.record(rounded_apart=self.evidence.recorded.get("rounded_apart", 0) + 1)
                if found.slight:
                    self.notes.append(f"{client.name} answers as the source does only with its rounding off")
                    return None
                cure = "With its rounding off it is right. Set that in the model's rt_info, or when you load it"
                return Difference(Culprit.PRECISION, f"{found.what}. {cure}")
            # What is left with the rounding off is the fault, and the first difference may be only rounding.
            found = remaining
        if found.culprit is Culprit.ENGINE:
            return replace(found, what=f"{found.what}. Look at its settings, and at how it pads and keeps its cache")
        return found

    def _with_rounding_off(
        self, client: Client, found: Difference, part_of: PartOf, row: int, features: Sequence[Features]
    ) -> Difference | None:
        """Return what is left of a row's difference with the engine's rounding off: all of it, if that cannot run."""
        try:
            said = part_of(transcribe(self.setup, self.answers, ClientSide(client.name, exact=True))).said
        except CannotLoad:
            return found
        if not said:
            return found
        case, served = list(said.items())[row]
        return ServedCase(self.setup, self.answers, case, features).judge(served)[1]
