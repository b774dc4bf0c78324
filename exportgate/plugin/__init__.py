"""The pytest plugin: it makes a test of each check on each cell, runs them, and reports what they found.

`exportgate/entry.py` calls `install`. pytest then comes to the files in this order:

Starting
    options.py        the command line's options
    hookspecs.py      the hooks through which a conftest.py adds targets and clients
    session.py        the hooks at the start and the end of a session, in every process
    command_line.py   from the options to the cells and the run's settings
    clients.py        which serving libraries each cell is checked in
    state.py          what all the hooks share during the session
    progress.py       what the run says while it works
    suite_lines.py    a line for each suite that ends, in place of pytest's dots
    distributed.py    under xdist: starting the workers, and dealing out the models
    briefing.py       what each of those workers is told

Collecting
    suite_paths.py    which suites and checks the arguments ask for
    suites.py         the built-in checks, and which cells each is for
    collection.py     adds the suites, makes a test for each cell, and sorts and selects the tests
    sharding.py       this job's share of the models, under --shard
    devices.py        under --gpu, requires a GPU that works

Running each check
    running.py        starts the check's cell, turns what the check raises into a failure or a skip, closes the cell
    open_cell.py      the one cell that is open, and how far its work has come
    reuse.py          under --reuse-verdicts, an earlier pass in place of the checks
    fixtures.py       what a check, or a test of the user's own, can take
    repeats.py        which earlier failure explains this one
    outcomes.py       makes the check's `Outcome`, and puts it on the test report
    recording.py      takes a cell's outcomes to the ledger and the model card
    description.py    what the reports say about a cell, beside its outcomes

Ending
    benchmarking.py   hands the times to pytest-benchmark
    summary.py        the exit code, the reports, the baseline and the last screen
    stale.py          after a usage error, removes an earlier run's reports
"""

import pytest

from exportgate.plugin import (
    benchmarking,
    collection,
    distributed,
    fixtures,
    hookspecs,
    options,
    outcomes,
    running,
    session,
)
from exportgate.workers import telemetry  # noqa: F401 (before a user's own test can import a runtime)


def install(config: pytest.Config, parser: pytest.Parser, taken: set[str], arguments: list[str]) -> None:
    """Add our options and hooks to pytest. `taken` holds the names of other people's options."""
    options.add_options(parser, taken)
    benchmarking.note_options(config, arguments)
    benchmarking.leave_no_empty_storage(config)
    config.pluginmanager.add_hookspecs(hookspecs)
    for module in (session, collection, fixtures, running, outcomes, distributed, benchmarking):
        config.pluginmanager.register(module)
