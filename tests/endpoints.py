"""Runs the endpoint suite's own claims against a stand-in server, in this process and with the source loaded once."""

import json
from contextlib import closing
from functools import cache
from pathlib import Path

import safetensors.torch

from exportgate.core.errors import Inconclusive, NotApplicable, NotChecked, Refused
from exportgate.judge.evidence import Evidence
from exportgate.judge.proving import Prove
from exportgate.miniatures.miniature import write_miniature
from exportgate.miniatures.tokenizer import END_OF_TURN
from exportgate.models.http.offers import find_offers
from exportgate.models.http.replies import Offers
from exportgate.models.http.server import ServerModel
from exportgate.models.http.transport import Transport
from exportgate.models.pytorch.study import study
from exportgate.models.source import SourceModel
from exportgate.plan.answers import Answers, Unanswered
from exportgate.plan.server_requests import ServerRequest
from exportgate.plan.setup import EndpointSetup
from exportgate.plugin.suites import suite_module
from exportgate.probes.script_writer import write_script
from exportgate.probes.vocabulary import read_vocabulary
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests.catalogue.handler import listening
from tests.catalogue.server import Api

CHECKS = [name for name in vars(suite_module("endpoint")) if name.startswith("test_") and "own_inputs" not in name]
PROBE_LENGTH = 400


def write_chat_model(folder):
    """A miniature whose window is longer than the short prompts. Like a real model, it says whole characters."""
    folder.mkdir(parents=True)
    write_miniature("mistral", None, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": 200}))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    vocabulary = read_vocabulary(Checkpoint(folder, ""))
    for token, row in enumerate(weights["lm_head.weight"]):
        row *= 1 if token == END_OF_TURN or vocabulary.is_legible(token) else 0
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_embedder(folder):
    folder.mkdir(parents=True)
    write_miniature("bert", "feature-extraction", folder)
    return folder


class Bench:
    """One source, against which any number of deployments are judged."""

    def __init__(self, folder: Path, task: str):
        self.folder = folder
        checkpoint = Checkpoint(folder, "digest")
        self.source = SourceModel(TASKS[task], checkpoint, study(TASKS[task], checkpoint, None))
        self.script = write_script(self.source, PROBE_LENGTH)
        self.vocabulary = read_vocabulary(checkpoint)
        reference = self.source.reference()
        self._ask_source = cache(lambda request: request.ask(reference))

    def run(self, deployment, checks=CHECKS, precision=None, budgets=None):
        """Return how each check ended and what it said, with its evidence."""
        with (
            listening(Api(self.folder, deployment)) as listener,
            closing(Transport(listener.url, None, 600)) as transport,
        ):
            server = ServerModel(transport, "served")
            first = self.script.scored[0]
            offers = Offers() if self.script.embeds else find_offers(server, first.query(True), first.query(False))
            setup = EndpointSetup(
                cell=None,
                source=self.source,
                budgets=budgets or {},
                provenance={},
                workloads=None,
                script=self.script,
                vocabulary=self.vocabulary,
                offers=offers,
                precision=precision,
            )
            settle = self._settler(server)
            return {check: _ending(check, Prove(setup, settle, Evidence())) for check in checks}

    def _settler(self, server):
        results = {}
        answers = Answers(results)

        def settle(function):
            while True:
                try:
                    return function(answers)
                except Unanswered as missing:
                    for request in missing.requests:
                        is_sent = isinstance(request, ServerRequest)
                        results[request] = request.ask(server) if is_sent else self._ask_source(request)

        return settle


def _ending(check, prove):
    endings = {NotApplicable: "n/a", NotChecked: "not checked", Inconclusive: "inconclusive"}
    try:
        getattr(suite_module("endpoint"), check)(prove)
        prove.evidence.require_proof()
    except (AssertionError, Refused, *endings) as error:
        return endings.get(type(error), "failed"), str(error), prove.evidence
    return "passed", "", prove.evidence
