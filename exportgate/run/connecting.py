"""The steps from a cell of the matrix to a server that can be checked: connect, and find out what it offers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from exportgate.core.private import public_path
from exportgate.matrix.schema import Endpoint
from exportgate.models.http.replies import Offers
from exportgate.models.source import SourceModel
from exportgate.plan.measurements import BaselineUnavailable, TimeBesideBaseline, TimeLoad
from exportgate.plan.planning import Plan
from exportgate.plan.provenance import Provenance
from exportgate.plan.request import AnyRequest
from exportgate.plan.server_requests import ServerRequest
from exportgate.plan.setup import EndpointSetup
from exportgate.probes.script import Script
from exportgate.probes.vocabulary import Vocabulary, read_vocabulary
from exportgate.run.executor import Executor
from exportgate.run.provenance import source_provenance
from exportgate.run.recorded_model import recorded_script
from exportgate.run.server_timing import time_server
from exportgate.run.starting import ReadyCell
from exportgate.run.steps import BuiltCell
from exportgate.run.timings import cell_workloads

if TYPE_CHECKING:
    from exportgate.models.http.server import ServerModel

# A server does not say what it runs on, and the machine that asks it does not matter.
_HARDWARE = "A server's own hardware"


@dataclass(frozen=True)
class Connection:
    """A server that has answered, with what it is to be asked."""

    server: "ServerModel"
    setup: EndpointSetup


def connect(built: BuiltCell) -> Connection:
    """Return the connection to a cell's server. It raises ServerLost if that does not serve the source's task."""
    # Collection does not pay for importing the HTTP library.
    from exportgate.models.http.offers import find_offers, find_served_name, require_embeddings
    from exportgate.models.http.server import ServerModel
    from exportgate.models.http.transport import Transport

    context, source = built.context, built.model.source
    endpoint, entry = context.cell.target, context.cell.model
    assert isinstance(endpoint, Endpoint)
    transport = Transport(endpoint.url, endpoint.api_key_env, entry.timeout)
    server = ServerModel(transport, endpoint.served_name or find_served_name(transport, entry.source.name))

    if recording := built.model.recording:
        script = recorded_script(recording)
    else:
        script = context.launcher.run("writing the prompts", script_for, source, entry.probe_length)
    context.launcher.tell(f"asking {endpoint.url} what it offers")
    first = script.scored[0]
    if script.embeds:
        require_embeddings(server, first.text)
        offers, vocabulary = Offers(), Vocabulary()
    else:
        vocabulary = context.launcher.run("reading the tokenizer", read_vocabulary, source.checkpoint)
        offers = find_offers(server, first.query(as_chat=True) if first.messages else None, first.query(as_chat=False))

    setup = EndpointSetup(
        cell=context.cell,
        source=source,
        budgets=built.budgets,
        provenance=_provenance(built, server),
        workloads=cell_workloads(built),
        script=script,
        vocabulary=vocabulary,
        offers=offers,
        precision=endpoint.precision,
    )
    return Connection(server, setup)


def start_endpoint(built: BuiltCell, connection: Connection, checks: Iterable[str]) -> ReadyCell:
    """Return a server's cell, ready to judge. The replies decide what the source is asked, so nothing is planned."""
    plan = Plan(dict.fromkeys(checks, ()))
    return ReadyCell(connection.setup, plan, EndpointExecutor(built, connection))


class EndpointExecutor(Executor):
    """The executor of a cell that is a server."""

    def __init__(self, built: BuiltCell, connection: Connection) -> None:
        super().__init__(built, files_digest=None)
        self._run_config = built.context.run_config
        self._connection = connection

    def _do(self, request: AnyRequest) -> object:
        server, setup = self._connection.server, self._connection.setup
        if isinstance(request, ServerRequest):
            return request.ask(server)
        if isinstance(request, TimeLoad):
            # The server may be on this machine.
            self._run_config.timing_lock.alone()
            return time_server(server, setup, self._run_config.rounds)
        if isinstance(request, TimeBesideBaseline):
            cure = "Run again when it is less busy, or save the baseline again."
            return BaselineUnavailable("a server cannot be run as it was then", cure)
        raise TypeError(f"Nothing runs a {type(request).__name__} for a server.")


def script_for(source: SourceModel, probe_length: int) -> Script:
    """Return what a server is asked. This runs in a worker."""
    from exportgate.probes.script_writer import write_script

    return write_script(source, probe_length)


def _provenance(built: BuiltCell, server: "ServerModel") -> Provenance:
    """Return a server's provenance. A baseline is published, so it has no URL."""
    served_name = public_path(server.transport.without_key(server.served_name))
    return {
        **source_provenance(built.model, built.context.run_config),
        "options": {"served_name": served_name},
        "files": None,
        "libraries": {},
        "hardware": _HARDWARE,
    }
