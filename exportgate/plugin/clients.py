"""Gives each cell the clients that were asked for and that suit it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pytest

from exportgate.core.errors import MatrixError, suggest
from exportgate.matrix.schema import Cell, Foreign, Matrix
from exportgate.models.clients import CLIENTS
from exportgate.models.clients.base import Client
from exportgate.plugin.options import option
from exportgate.run.foreign import runtime_of


def with_clients(config: pytest.Config, matrix: Matrix, cells: Sequence[Cell]) -> list[Cell]:
    """`--client` stands for an export's own list, that for its model's, and that for the matrix's."""
    known = _known(client for found in config.hook.pytest_exportgate_clients() for client in found)
    listed = [Cell(model, target) for model in matrix.models for target in model.targets]
    suited: dict[tuple[str, str], bool] = {}
    for cell in (*listed, *cells):
        where, names = _asked(cell, matrix, None)
        for name in names:
            suited[where, name] = suited.get((where, name)) or _suits(_find(name, known, where), cell)
    for where, name in (key for key, found in suited.items() if not found):
        raise MatrixError(f"{where}: {name} suits none of its targets. {known[name].scope} Add one, or remove it.")

    def clients(cell: Cell) -> tuple[Client, ...]:
        where, names = _asked(cell, matrix, option(config, "client"))
        return tuple(client for name in dict.fromkeys(names) if _suits(client := _find(name, known, where), cell))

    return [replace(cell, clients=found) if (found := clients(cell)) else cell for cell in cells]


def idle_client(config: pytest.Config, selected: Sequence[Cell]) -> str | None:
    """What is wrong, if `--client` names one that would not run."""
    used = {client.name for cell in selected for client in cell.clients}
    for name in (name for name in option(config, "client") or () if selected and name not in used):
        known = _known(client for found in config.hook.pytest_exportgate_clients() for client in found)
        return f"--client: {name} suits none of the selected cells. {known[name].scope} Select one, or remove it."
    return None


def sole_users(cells: Sequence[Cell]) -> dict[str, set[str]]:
    """By model: the clients that no other model has. Its task may not be known yet, and they may not suit that."""
    users: dict[str, set[str]] = {}
    for cell in cells:
        for client in cell.clients:
            users.setdefault(client.name, set()).add(cell.model.name)
    models = {cell.model.name for cell in cells if cell.clients}
    return {model: {name for name, found in users.items() if found == {model}} for model in models}


def _known(own: Iterable[Client]) -> dict[str, Client]:
    clients = dict(CLIENTS)
    for client in own:
        if not isinstance(client, Client):
            raise MatrixError(f"A registered client must be an exportgate Client, not {client!r}.")
        if "<" in client.server.__qualname__:
            raise MatrixError(f"{client.name}'s server must be a class defined at the top of a module.")
        if clients.setdefault(client.name, client) is not client:
            raise MatrixError(f"Two clients are named {client.name!r}. Rename yours.")
    return clients


def _find(name: str, known: Mapping[str, Client], where: str) -> Client:
    if name not in known:
        raise MatrixError(f"{where}: unknown client {name!r}. {suggest(name, known)}")
    return known[name]


def _asked(cell: Cell, matrix: Matrix, named: Sequence[str] | None) -> tuple[str, Sequence[str]]:
    """Where a cell's clients are listed, and their names."""
    if named:
        return "--client", named
    if isinstance(cell.target, Foreign) and cell.target.clients is not None:
        entry = cell.target.entry or cell.target.name
        return f"clients under [models.{cell.model.name}.artifacts.{entry}]", cell.target.clients
    if cell.model.clients is not None:
        return f"clients under [models.{cell.model.name}]", cell.model.clients
    return "clients under [exportgate]", matrix.clients


def _suits(client: Client, cell: Cell) -> bool:
    """As far as can be told before the checkpoint is read."""
    if cell.gpu or (cell.model.task and client.tasks and cell.model.task not in client.tasks):
        return False
    return (runtime := runtime_of(cell)) is None or runtime.suffix in client.suffixes
