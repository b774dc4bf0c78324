"""The `Task` of causal language models. PyTorch is imported only by what runs in a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exportgate.core.precision import Rounding
from exportgate.graphs.signature import Graph
from exportgate.parity.answer import Answer
from exportgate.parity.fingerprint import OutputFingerprint, odds_of
from exportgate.runtimes.base import Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import Score
from exportgate.tasks.settings import generation_behaviour, tokenizer_behaviour
from exportgate.tasks.text_generation.driver import Driver as drive
from exportgate.tasks.text_generation.facts import Facts
from exportgate.tasks.text_generation.pattern import pattern
from exportgate.tasks.text_generation.probe import Probe
from exportgate.tasks.text_generation.probes import make_probes as probes
from exportgate.tasks.text_generation.probes import typical
from exportgate.tasks.text_generation.wiring import broken_promises, layout, wire
from exportgate.timing.workload import Workload

if TYPE_CHECKING:
    from exportgate.graphs.tracing import Traceable

GRAPH_CODE = "exportgate.tasks.text_generation.traceable"
LIBRARIES = ()
BUDGETS = {"max_kl": True, "min_top1": True}

__all__ = ["broken_promises", "drive", "layout", "pattern", "probes", "typical", "wire"]


def study(checkpoint: Checkpoint, inputs: Path | None) -> Mapping[str, Any]:
    from exportgate.tasks.text_generation.study import study

    return asdict(study(checkpoint, inputs))


def facts(studied: Mapping[str, Any], checkpoint: Checkpoint, inputs: Path | None) -> Facts:
    return Facts(**{**studied, "checkpoint": checkpoint})


def at_context(workload: Workload, tokens: int) -> Workload:
    return replace(workload, prompt_tokens=tokens)


def score(facts: Facts, probes: Sequence[Probe], ours: Sequence[Answer], theirs: Sequence[Answer]) -> Score:
    """KL and top-1 agreement, which every task with logits gets, are all that there is to it."""
    return Score()


def fingerprint(facts: Facts, probe: Probe, answer: Answer) -> OutputFingerprint:
    from exportgate.sources.loading import words

    assert facts.checkpoint is not None
    prompt, reply = (words(facts.checkpoint, ids) for ids in (probe.rows[0], answer.labels.tolist()))
    return OutputFingerprint(prompt, reply, odds_of(answer))


def probe(content: Sequence[int]) -> Probe:
    return Probe.of("your own ids", map(int, content), keep=len(content))


def load_model(checkpoint: Checkpoint) -> Any:
    from exportgate.tasks.text_generation.calling import load_model

    return load_model(checkpoint)


def traceables(model: Any, options: Mapping[str, Any]) -> "dict[str, Traceable]":
    from exportgate.tasks.text_generation.traceable import traceable

    return {"model.onnx": traceable(model, options)}


def eager(model: Any, taps: bool = False) -> tuple[Graph, Session]:
    from exportgate.tasks.text_generation.eager import as_graph

    return as_graph(model, taps)


def reference(checkpoint: Checkpoint, facts: Facts, rounding: Rounding, taps: bool) -> drive:
    from exportgate.parity.twin import apply_rounding

    graph, session = eager(apply_rounding(load_model(checkpoint), rounding), taps)
    return drive({"model": session}, wire({"model": graph}, facts, {}, None), facts, {})


def behaviour(aspect: str, folder: Path, trust_remote_code: bool) -> dict[str, Any] | None:
    if aspect == "tokenizer":
        return tokenizer_behaviour(folder, trust_remote_code)
    return generation_behaviour(folder) if aspect == "generation" else None
