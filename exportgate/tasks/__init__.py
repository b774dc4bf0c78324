"""A task is all that is particular to a kind of model. Suites, exporters and runtimes see only these interfaces."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, cast

from exportgate.core.arrays import Array
from exportgate.core.errors import NotApplicable
from exportgate.core.limits import Limits
from exportgate.core.precision import Rounding
from exportgate.graphs.signature import Graph
from exportgate.parity.answer import Answer
from exportgate.parity.fingerprint import OutputFingerprint
from exportgate.runtimes.base import Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.timing.workload import Workload

if TYPE_CHECKING:
    from exportgate.graphs.tracing import Traceable

TEXT_GENERATION = "text-generation"
GENERATIVE = (TEXT_GENERATION, "text2text-generation", "image-to-text", "automatic-speech-recognition")
_ENCODERS = ("feature-extraction", "text-classification", "image-classification")
# By a graph's role, then by module: the name of that module's output among the graph's outputs.
Taps = Mapping[str, Mapping[str, str]]
# The module that holds each task.
TASKS = {
    TEXT_GENERATION: "exportgate.tasks.text_generation.task",
    **dict.fromkeys([*GENERATIVE[1:], *_ENCODERS], "exportgate.tasks.encoding.task"),
}
# Model types whose miniature is not a causal model unless `task` says so.
MINIATURE_TASKS = {
    "trocr": "image-to-text",
    "t5": "text2text-generation",
    "whisper": "automatic-speech-recognition",
    "bert": "feature-extraction",
    "distilbert": "text-classification",
    "vit": "image-classification",
}
# Groups that are only scored, so that no twin has to predict their error.
_SCORED = ("scored", "own_scored", "watched")


class Probe(Protocol):
    """A fixed input, with a plan for feeding it. Probes are hashable, and equal if they feed the same."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """How many tokens it feeds, padding included. An image or a recording counts as a thousand."""

    def digest(self) -> str: ...

    def describe(self) -> str: ...

    def forced(self) -> Self:
        """The probe without any free generation, so that two models get the same input throughout."""

    def continued(self, tokens: Sequence[int]) -> Self:
        """The steps that generating `tokens` took, as a forced probe."""

    def plain(self) -> Sequence[Self]:
        """Each row alone, unpadded and in one step. In order, their answers line up with this probe's."""

    def simpler(self, first_wrong: tuple[int, int] | None) -> Iterator[Self]:
        """Smaller probes that may fail in the same way, boldest first."""

    def reworded(self) -> Self:
        """The same shape and plan, with other content."""


@dataclass(frozen=True)
class Probes:
    """A cell's probes, in groups that read as attributes: `probes.text`."""

    # By suite, then by group. A group that the artifact cannot take is the reason why.
    groups: Mapping[str, Mapping[str, tuple[Probe, ...] | str]]
    baseline: Probe
    smallest: Probe
    # The lengths reached, and the switches in the config that were not.
    coverage: Mapping[str, Any] = field(default_factory=dict)

    def __getattr__(self, name: str) -> tuple[Probe, ...]:
        group = next((suite[name] for suite in vars(self).get("groups", {}).values() if name in suite), None)
        if group is None:
            raise AttributeError(name)
        if isinstance(group, str):
            raise NotApplicable(group)
        return cast(tuple[Probe, ...], group)

    def only(self, names: Collection[str]) -> Self:
        """These groups, with their `_plain` partners."""
        groups = {
            suite: {name: group for name, group in found.items() if name.removesuffix("_plain") in names}
            for suite, found in self.groups.items()
        }
        return replace(self, groups=groups)

    def of_suite(self, suite: str) -> list[Probe]:
        return [probe for group in self.groups.get(suite, {}).values() if not isinstance(group, str) for probe in group]

    def predicted(self, suites: Iterable[str]) -> list[Probe]:
        """The probes on which an artifact's error is held against its twin's."""
        groups = [
            group for suite in suites for name, group in self.groups.get(suite, {}).items() if name not in _SCORED
        ]
        return [probe.forced() for group in groups if not isinstance(group, str) for probe in group]

    def paired(self, suites: Iterable[str]) -> list[Probe]:
        """The probes on which an artifact is compared with itself: those whose group has a `_plain` partner."""
        groups = [(suite, name) for suite in suites for name in self.groups.get(suite, {})]
        found = [self.groups[suite][name] for suite, name in groups if (suite, f"{name}_plain") in groups]
        return [probe for group in found if not isinstance(group, str) for probe in group]


class Facts(Protocol):
    """What a task has learned about a source. It is stored as JSON."""

    @property
    def parameters(self) -> int:
        """How many an export needs, counting tied ones once."""

    @property
    def tied_parameters(self) -> int: ...

    @property
    def all_parameters(self) -> int:
        """With the parts that the task never runs."""

    @property
    def matrix_sizes(self) -> Sequence[int]:
        """How many values each distinct matrix has."""

    @property
    def max_length(self) -> int | None:
        """The most tokens that it has positions for."""

    @property
    def labels(self) -> Sequence[str]:
        """What a classifier's columns mean."""

    @property
    def notes(self) -> Sequence[str]: ...


class Wiring(Protocol):
    """How a task drives an artifact's graphs, worked out from their signatures."""

    @property
    def limits(self) -> Limits: ...

    @property
    def other_outputs(self) -> Sequence[str]:
        """Outputs beside the logits whose meaning is known from their names."""

    @property
    def repeats(self) -> Sequence[str]:
        """The roles of graphs that, by design, hold weights which another graph holds too."""


@dataclass(frozen=True)
class Score:
    """A task's own measure of quality, over several answers."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    # The inputs on which the two differ most, for a person to look at.
    examples: Sequence[Mapping[str, str]] = ()


class Driver(Protocol):
    """Loaded graphs, or the reference, ready for probes. It lives in a worker."""

    def replay(self, probe: Any) -> Answer: ...

    def overwritten(self, probe: Any) -> list[str]:
        """The outputs of one call that the next call changes."""

    def trace(self, probe: Any) -> dict[str, Array]:
        """Inner values at the probe's real positions, one row each, in the order in which they are computed."""

    def serve(self, workload: Workload) -> Iterator[str]:
        """One request, as a server would make it. After each step, its kind: "encode", "prompt" or "decode"."""


class Task(Protocol):
    """Whatever takes a checkpoint runs in a worker."""

    @property
    def GRAPH_CODE(self) -> str:
        """The module that decides what an exported graph holds."""

    @property
    def LIBRARIES(self) -> Sequence[str]:
        """What shapes its inputs, beside transformers."""

    @property
    def BUDGETS(self) -> Mapping[str, bool]:
        """The budgets on quality that it can be held to, and whether each holds when the user sets none."""

    def study(self, checkpoint: Checkpoint, inputs: Path | None) -> Mapping[str, Any]: ...

    def facts(self, studied: Mapping[str, Any], checkpoint: Checkpoint, inputs: Path | None) -> Facts: ...

    def traceables(self, model: Any, options: Mapping[str, Any]) -> "dict[str, Traceable]":
        """By the name of each one's ONNX file."""

    def load_model(self, checkpoint: Checkpoint) -> Any: ...

    def eager(self, model: Any, taps: bool = False) -> tuple[Graph, Session]:
        """A PyTorch model, presented as a graph."""

    def reference(self, checkpoint: Checkpoint, facts: Any, rounding: Rounding, taps: bool) -> Driver: ...

    def layout(self, folder: Path, suffix: str) -> dict[str, Path]:
        """The graph files in a folder, by their role."""

    def wire(
        self, graphs: Mapping[str, Graph], facts: Any, names: Mapping[str, str], folder: Path | None
    ) -> Wiring: ...

    def drive(self, sessions: Mapping[str, Session], wiring: Any, facts: Any, taps: Taps) -> Driver: ...

    def probes(self, facts: Any, limits: Limits, options: Mapping[str, Any], length: int, seed: int) -> Probes: ...

    def probe(self, content: Any) -> Probe:
        """A user's own token ids as a probe that keeps all its logits."""

    def typical(self, facts: Any, limits: Limits) -> Sequence[Probe]:
        """The model's own inputs, or else natural ones, for an exporter that sets its ranges from them."""

    def at_context(self, workload: Workload, tokens: int) -> Workload | None:
        """The workload with this many tokens before the first that it makes. None if there are no tokens."""

    def score(self, facts: Any, probes: Sequence[Any], ours: Sequence[Answer], theirs: Sequence[Answer]) -> Score: ...

    def fingerprint(self, facts: Any, probe: Any, answer: Answer) -> OutputFingerprint:
        """What a baseline keeps of an answer to one of the `watched` probes."""

    def broken_promises(self, wiring: Any, facts: Any, options: Mapping[str, Any]) -> list[str]:
        """How the signature differs from the one that a target with these options promises."""

    def behaviour(self, aspect: str, folder: Path, trust_remote_code: bool) -> dict[str, Any] | None:
        """What the `tokenizer`, `processor` or `generation` settings in a folder do; None if it has none.

        A value of `...` is one that the folder's format cannot state.
        """

    def pattern(self, probe: Any, facts: Any, depends_on_content: bool) -> list[str]:
        """What the features of a probe that cannot be made simpler suggest."""


def load_task(name: str) -> Task:
    """A module is one task, or has several in its `TASKS`."""
    module = import_module(TASKS[name])
    return cast(Task, getattr(module, "TASKS", {}).get(name, module))
