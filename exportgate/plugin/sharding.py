"""`--shard=I/N`: which models are this job's, and what its report needs in order to be merged with the others."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pytest

from exportgate.core.digests import value_digest
from exportgate.core.errors import MatrixError
from exportgate.matrix.schema import Cell
from exportgate.plugin.benchmarking import turned_off
from exportgate.plugin.options import option, path_option, seed
from exportgate.plugin.state import State
from exportgate.reports.baseline import Entries
from exportgate.reports.cell import Shard

# Ours, then those of GitHub, GitLab, Buildkite and Azure. Each stays the same when one job is run again.
_RUN_ID_VARIABLES = ("EXPORTGATE_RUN_ID", "GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID", "BUILD_BUILDID")


@dataclass(frozen=True)
class ShardOption:
    """The value of `--shard=INDEX/COUNT`. The index counts from 1."""

    index: int
    count: int


def requested_shard(config: pytest.Config) -> ShardOption | None:
    """Return the shard that the command line asks for, if any. A malformed one raises a `MatrixError`."""
    text = option(config, "shard")
    if text is None:
        return None
    if match := re.fullmatch(r"(\d+)/(\d+)", text.strip()):
        shard = ShardOption(index=int(match[1]), count=int(match[2]))
        if 1 <= shard.index <= shard.count:
            return shard
    raise MatrixError(f"--shard={text}: write I/N with I from 1 to N, such as --shard=1/3.")


def models_of_shard(shard: ShardOption, selected: Iterable[Cell]) -> set[str]:
    """Return the names of a shard's models. The selected models are dealt out in the matrix's order."""
    models = list(dict.fromkeys(cell.model.name for cell in selected))
    return set(models[shard.index - 1 :: shard.count])


def describe_shard(config: pytest.Config, state: State) -> Shard | None:
    """Return what the report says of this shard, or None if the run is not sharded."""
    shard = requested_shard(config)
    if shard is None:
        return None
    return Shard(
        index=shard.index,
        count=shard.count,
        cells=state.sharded,
        run=_run_id(),
        matrix=state.briefing.matrix_digest,
        options=_shared_options(config, state.briefing.baseline),
    )


def _run_id() -> str | None:
    for variable in _RUN_ID_VARIABLES:
        if os.environ.get(variable):
            return os.environ[variable]
    return None


def _shared_options(config: pytest.Config, baseline: Entries | None) -> dict[str, Any]:
    """Return the options that all the shards of a run must have. They hold no path, as machines may differ."""
    suite_files = [path[path.rindex("suites/") :] for path in config.option.file_or_dir if "suites/t" in path]
    options = {
        "-k": config.getoption("keyword"),
        "-m": config.getoption("markexpr"),
        "--deselect": sorted(config.getoption("deselect") or ()),
        "suites": sorted(suite_files),
        "--target": sorted({name.lower() for name in option(config, "target") or ()}),
    }
    if option(config, "client"):
        options["--client"] = sorted(option(config, "client"))
    return options | {
        "--large": option(config, "large"),
        "--gpu": option(config, "gpu"),
        "--hypothesis-seed": seed(config),
        "--baseline": _baseline_identity(config, baseline),
        "--baseline-python": bool(option(config, "baseline-python")),
        "--benchmark-skip": turned_off(config),
        "--benchmark-only": config.getoption("benchmark_only", False),
    }


def _baseline_identity(config: pytest.Config, baseline: Entries | None) -> object:
    """Return a value that is equal in two shards if they are compared with the same baseline."""
    if not baseline:
        return baseline
    if path_option(config, "baseline") == path_option(config, "save-baseline"):
        # Shards that take turns to save into the baseline each see another one.
        return "rewritten"
    return value_digest(baseline)
