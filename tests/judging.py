"""A cell made of values, for the tests of planning and judging. Nothing is loaded, and no process is started."""

from dataclasses import dataclass, replace
from pathlib import Path

from exportgate.core.errors import GateError, NotApplicable, Refused
from exportgate.core.precision import Precision
from exportgate.models.capabilities import Capabilities
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import DecoderFacts, Facts, Parameters, Samples
from exportgate.plan.answers import Answers, Unanswered
from exportgate.plan.pairing import Pairing
from exportgate.plan.setup import Setup
from exportgate.probes.groups import Coverage, Probes
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests.answers import NATURAL

DECODER = DecoderFacts(7, (), stop_ids=(1,), cache={"0.key": (1, 2)})
FACTS = Facts(Samples((), (), (), ()), Parameters(1, 0, 1, ()), decoder=DECODER)
PROBES = Probes({"natural": (NATURAL,), "scored": (NATURAL,), "decode": ()}, NATURAL, Coverage(40, [], [], 0))


def make_setup(precision=None, facts=FACTS, probes=PROBES, head=None, is_moe=False, **fields):
    task = TASKS["text-generation"]
    source = SourceModel(replace(task, head=head or task.head), Checkpoint(Path("nowhere"), ""), facts)
    original = Pairing(facts, precision or Precision(), probes.natural, is_moe)
    fields = {"capabilities": Capabilities(), "closest": (original,), "budgets": {}} | fields
    return Setup(source=source, probes=probes, original=original, **fields)


@dataclass
class Rounds:
    """Answers each request by a function of it, and keeps the requests of each round."""

    respond: object

    def __post_init__(self):
        self.results, self.rounds = {}, []
        self.answers = Answers(self.results)

    @property
    def asked(self):
        return [request for requests in self.rounds for request in requests]

    def run(self, requests):
        self.rounds.append(list(requests))
        for request in self.rounds[-1]:
            try:
                self.results[request] = self.respond(request)
            except (GateError, NotApplicable, Refused) as error:
                self.results[request] = error

    def settle(self, function):
        while True:
            try:
                return function(self.answers)
            except Unanswered as missing:
                self.run(missing.requests)
