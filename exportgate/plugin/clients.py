"""Gives each cell the clients that were asked for and that suit it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pytest

from exportgate.core.errors import MatrixError, suggest
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell, Foreign, Matrix
from exportgate.models.clients import CLIENTS
from exportgate.models.clients.base import Client
from exportgate.plugin.options import option
from exportgate.run.foreign import runtime_of


@dataclass(frozen=True)
class _ClientList:
    """The names of some clients, and the place where the user has listed them, as a message names it."""

    place: str
    names: Sequence[str]


def with_clients(config: pytest.Config, matrix: Matrix, cells: Sequence[Cell]) -> list[Cell]:
    """Return the cells with their clients: those that `--client` names, or else those that the matrix lists."""
    known = _known_clients(config)
    _require_listed_clients_to_suit(matrix, cells, known)
    named = option(config, "client")
    result = []
    for cell in cells:
        wanted = _ClientList("--client", named) if named else _listed_for(cell, matrix)
        suitable = tuple(client for client in _look_up(wanted, known) if _suits(client, cell))
        if suitable and cell.model.source.recording:
            cause = f"{suitable[0].name} is held against the source itself, and {cell.id} has only a recording"
            raise MatrixError(f"{wanted.place}: {cause}. Give the model's source, or remove the client.")
        result.append(replace(cell, clients=suitable) if suitable else cell)
    return result


def require_named_clients_to_run(config: pytest.Config, selected: Sequence[Cell]) -> None:
    """Raise a `MatrixError` if `--client` names one that none of the selected cells has."""
    if not selected:
        return
    used = {client.name for cell in selected for client in cell.clients}
    for name in option(config, "client") or ():
        if name not in used:
            scope = _known_clients(config)[name].scope
            raise MatrixError(f"--client: {name} suits none of the selected cells. {scope} Select one, or remove it.")


def clients_of_one_model(cells: Sequence[Cell]) -> dict[str, set[str]]:
    """Return, by model, the names of the clients that no other model has.

    A model's task may not be known yet. If such a client turns out not to suit it, the client would run nowhere.
    """
    models_by_client: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        for client in cell.clients:
            models_by_client[client.name].add(cell.model.name)
    clients_by_model: dict[str, set[str]] = defaultdict(set)
    for client_name, models in models_by_client.items():
        if len(models) == 1:
            (model,) = models
            clients_by_model[model].add(client_name)
    return dict(clients_by_model)


def _known_clients(config: pytest.Config) -> dict[str, Client]:
    """Return the built-in clients and those that the project registers, by name."""
    known = dict(CLIENTS)
    for registered in config.hook.pytest_exportgate_clients():
        for client in registered:
            if not isinstance(client, Client):
                raise MatrixError(f"A registered client must be an exportgate Client, not {client!r}.")
            # Another interpreter imports the server, and cannot reach a class that has <locals> in its name.
            if "<" in client.server.__qualname__:
                raise MatrixError(f"{client.name}'s server must be a class defined at the top of a module.")
            if client.name in known and known[client.name] is not client:
                raise MatrixError(f"Two clients are named {client.name!r}. Rename yours.")
            known[client.name] = client
    return known


def _require_listed_clients_to_suit(matrix: Matrix, cells: Sequence[Cell], known: Mapping[str, Client]) -> None:
    """Raise if a list in the matrix has a client that suits none of the cells which that list is for."""
    matrix_cells = [Cell(model, target) for model in matrix.models for target in model.targets]
    # By the place of a list and the name of a client in it.
    suits_a_cell: dict[tuple[str, str], bool] = {}
    for cell in (*matrix_cells, *cells):
        listed = _listed_for(cell, matrix)
        for client in _look_up(listed, known):
            key = (listed.place, client.name)
            if not suits_a_cell.get(key):
                suits_a_cell[key] = _suits(client, cell)
    for (place, name), suits in suits_a_cell.items():
        if not suits:
            raise MatrixError(f"{place}: {name} suits none of its targets. {known[name].scope} Add one, or remove it.")


def _listed_for(cell: Cell, matrix: Matrix) -> _ClientList:
    """Return the matrix's list of clients for a cell: its export's own, or else its model's, or else the shared one."""
    if isinstance(cell.target, Foreign) and cell.target.clients is not None:
        entry = cell.target.entry or cell.target.name
        return _ClientList(f"clients under [models.{cell.model.name}.artifacts.{entry}]", cell.target.clients)
    if cell.model.clients is not None:
        return _ClientList(f"clients under [models.{cell.model.name}]", cell.model.clients)
    return _ClientList("clients under [exportgate]", matrix.clients)


def _look_up(listed: _ClientList, known: Mapping[str, Client]) -> list[Client]:
    """Return the clients in a list, each once."""
    clients = []
    for name in dict.fromkeys(listed.names):
        if name not in known:
            raise MatrixError(f"{listed.place}: unknown client {name!r}. {suggest(name, known)}")
        clients.append(known[name])
    return clients


def _suits(client: Client, cell: Cell) -> bool:
    """Return whether a client can serve a cell, as far as can be told before the checkpoint is read."""
    if cell.gpu or cell.is_endpoint or (isinstance(cell.target, Target) and not cell.target.suits_clients):
        return False
    if cell.model.task and client.tasks and cell.model.task not in client.tasks:
        return False
    runtime = runtime_of(cell)
    return runtime is None or runtime.suffix in client.suffixes
