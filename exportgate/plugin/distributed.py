"""Under xdist: a model's cells stay on one worker, and the workers of a machine share its cores and GPUs."""

import re
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

import pytest

from exportgate.core.errors import summarise
from exportgate.plugin.briefing import send_briefing
from exportgate.plugin.state import STATE

# The report's lines about workers that dropped and could not be replaced.
LOST_WORKERS = pytest.StashKey[list[str]]()

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# The key in a worker's output under which it leaves a usage error for the controller.
_REFUSAL = "exportgate_refusal"
# xdist's schedulers that keep groups of tests together, by their value of --dist.
_GROUPING_SCHEDULERS = {
    "loadfile": "LoadFileScheduling",
    "loadgroup": "LoadGroupScheduling",
    "loadscope": "LoadScopeScheduling",
}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """Add the option that loads this plugin in each worker, even in a folder with no matrix."""
    given = config.invocation_params
    config.invocation_params = replace(given, args=(*given.args, "--exportgate-worker"))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Tell a worker what it needs to read the matrix and the baseline as this process has, and to share its machine."""
    host = _host(str(node.gateway.spec))
    on_same_machine = [spec.id for spec in node.nodemanager.specs if _host(str(spec)) == host]
    place = on_same_machine.index(node.gateway.id) if node.gateway.id in on_same_machine else 0
    briefing = node.config.stash[STATE].briefing
    send_briefing(node, replace(briefing, workers_on_machine=len(on_same_machine), place_on_machine=place))


def is_local(config: pytest.Config) -> bool:
    """Return whether every worker runs on this machine."""
    specs = config.getoption("tx", None) or ()
    return not any(_host(spec) for spec in specs)


def _host(spec: str) -> str:
    """Return the host in a worker's specification, such as `ssh=-p 22 me@far//chdir=x`. This machine's is empty."""
    match = re.search(r"(?:ssh|socket)=(.*?)(?://|$)", spec)
    if match is None:
        return ""
    # ssh's own options come before it.
    destination = match[1].split()[-1]
    without_user = destination.rpartition("@")[2]
    host = re.sub(r":\d+$", "", without_user)
    return "" if host in _LOOPBACK_HOSTS else host


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    """Return a scheduler that gives all of a model's tests to one worker, or None to leave the choice to xdist."""
    from xdist import scheduler

    state = config.stash[STATE]
    mode = config.getoption("dist")
    mode_has_groups = mode in _GROUPING_SCHEDULERS
    if mode == "each":
        return None
    if not mode_has_groups and not state.collecting:
        return None

    models_by_cell = {cell.id: cell.model.name for cell in state.cells}
    base = getattr(scheduler, _GROUPING_SCHEDULERS[mode if mode_has_groups else "loadscope"])

    class ByModel(base):  # type: ignore[misc,valid-type]
        def _split_scope(self, nodeid: str) -> Any:
            if group := _model_in(nodeid, models_by_cell):
                return group
            # Any other test is grouped as --dist says, or else is a group by itself.
            return super()._split_scope(nodeid) if mode_has_groups else nodeid

    return ByModel(config, log)


def _model_in(nodeid: str, models_by_cell: Mapping[str, str]) -> str | None:
    """Return the name of the group for the model whose cell is in a test's id, or None if it has no cell.

    A user's test may have other parameters, which pytest joins to the cell's id with hyphens.
    """
    escaped = nodeid.partition("[")[2].removesuffix("]")
    # pytest escapes whatever is not ASCII in an id.
    parameters = escaped.encode().decode("unicode_escape", "replace")
    parts = parameters.split("-")
    for start in range(len(parts)):
        # The longest comes first, so that onnx-int8 is not taken for onnx.
        for stop in range(len(parts), start, -1):
            cell_id = "-".join(parts[start:stop])
            if cell_id in models_by_cell:
                return f"model {models_by_cell[cell_id]}"
    return None


def refuse(config: pytest.Config, items: list[pytest.Item], reason: str) -> None:
    """Exit 4, for a mistake that only collection shows. A worker runs nothing, and leaves that to the controller."""
    items.clear()
    if not hasattr(config, "workeroutput"):
        raise pytest.UsageError(reason) from None
    config.workeroutput[_REFUSAL] = reason


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Raise the usage error that a worker has left for the controller, if any."""
    reason = getattr(node, "workeroutput", {}).pop(_REFUSAL, None)
    if reason:
        raise pytest.UsageError(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """Let the run end with its reports when a worker's machine is lost, and fail it if checks were left undone."""
    controller: Any = session.config.pluginmanager.get_plugin("dsession")
    if not hasattr(controller, "_clone_node"):
        return (yield)
    lost = session.config.stash.setdefault(LOST_WORKERS, [])
    _survive_lost_machines(controller, lost)

    try:
        result = yield
    except (RuntimeError, OSError):
        # No worker is left, or work was sent to one that has dropped too.
        if not lost:
            raise
        result = True

    if lost and not _has_run_everything(controller):
        lost.append("Some checks were not run. Bring that worker back or leave it out, and run again.")
        session.testsfailed += 1
        controller.report_line("\n".join(["", *lost]))
    return result


def _survive_lost_machines(controller: Any, lost: list[str]) -> None:
    """Make xdist's controller add a line to `lost` when it cannot replace a worker.

    xdist replaces a worker that drops with one on the same machine, and crashes if that machine has gone.
    """
    replace_worker = controller._clone_node

    def try_to_replace(node: Any) -> None:
        try:
            replace_worker(node)
        except Exception as error:
            cause = summarise(error, 120)
            lost.append(f"The worker {node.gateway.spec} dropped, and cannot be reached ({cause}).")
            if not controller.sched.collection_is_completed:
                # The others would wait for it for ever.
                controller.triggershutdown()

    controller._clone_node = try_to_replace


def _has_run_everything(controller: Any) -> bool:
    return bool(controller.sched.collection_is_completed and controller.sched.tests_finished)
