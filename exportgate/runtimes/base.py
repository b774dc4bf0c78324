"""What a backend's runtime provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core import libraries
from exportgate.core.arrays import Array, DeviceArray
from exportgate.graphs.signature import Graph
from exportgate.sources.checkpoint import Checkpoint


@dataclass(frozen=True)
class Loading:
    """How to load a graph."""

    task: str
    precision: str = "fp32"
    # Whether the runtime may rewrite the graph as it loads it.
    optimise: bool = True
    # Names of inner values to return beside the outputs.
    taps: tuple[str, ...] = ()
    # Whether to raise an error if an fp16 value is out of range.
    watch_range: bool = False
    # The target's options.
    options: Mapping[str, Any] = field(default_factory=dict)
    # For formats that hold weights alone: which class, and whose code, may load them.
    source: Checkpoint | None = None
    # Whether products with quantised weights may round their other input, as the file asks.
    round_activations: bool = True
    # Whether to keep the runtime's default precision, as most of its users do. If not, its own rounding is off.
    defaults: bool = False
    # Whether to undo the target's option `last_logits`, so that the graph gives logits at every position.
    every_position: bool = False
    # Whether to spare memory at some cost in time, which the checks of a very large model do.
    frugal: bool = False
    # A folder in which the runtime may keep the kernels that it compiles, for the next load of this artifact.
    kernels: Path | None = None


class Session(ABC):
    """A loaded graph."""

    @abstractmethod
    def run(self, feeds: Mapping[str, DeviceArray]) -> Mapping[str, DeviceArray]:
        """Return the outputs by name. They belong to the caller: the next call must not change them."""

    def to_host(self, value: DeviceArray) -> Array:
        """Return an output as a numpy array. Outputs that are only fed back may stay on a device."""
        return np.asarray(value)

    def reset(self) -> None:  # noqa: B027 (only a stateful graph has anything to do)
        """Forget the cache that a stateful graph keeps."""

    def starts_afresh(self) -> bool:
        """Return whether each step works through the whole row again, so that one step does as well as many."""
        return False

    def for_timing(self) -> "Session":
        """Return the session to time: this one, unless it answers probes in a slower way than it would serve."""
        return self

    def state(self) -> Mapping[str, Array]:
        """Return the cache that a stateful graph keeps."""
        return {}

    def state_names(self) -> Sequence[str]:
        """Return the names of the tensors in a stateful graph's cache."""
        return list(self.state())

    def set_state(self, values: Mapping[str, DeviceArray]) -> None:
        """Replace the cache that a stateful graph keeps, by the names of its tensors."""
        raise NotImplementedError("this runtime cannot be given a cache")

    def settings(self) -> Mapping[str, str]:
        """Return the settings that took effect, such as the device and the precision of the arithmetic."""
        return {}


class Runtime(ABC):
    """Reads and loads one format. Its methods run in a worker, apart from `obstacle`."""

    # The suffix of its graph files.
    suffix: str
    # The distributions that it needs, where "a|b" is either, and the extra of exportgate that installs them.
    requires: tuple[str, ...] = ()
    extra: str | None = None
    # The modules that may be imported ahead of time, before workers are forked.
    modules: tuple[str, ...] = ()
    # Whether it runs on a GPU.
    gpu: bool = False
    # Whether it can load a graph with `Loading.optimise` off, for the diagnosis.
    optimisation_is_optional: bool = False
    # Whether it computes fp16 values in fp32, and so shows their overflow only under `Loading.watch_range`.
    hides_overflow: bool = False
    # Whether it can load a graph with `Loading.round_activations` off.
    rounding_is_optional: bool = False
    # Whether it does that by expanding all the weights to fp32, which it can do with those of 16 bits too.
    expands_weights: bool = False
    # Whether it looks GELU up in a table of fp16 values, even in an fp32 model.
    has_half_gelu: bool = False
    # Whether it runs GGUF files. Such a file holds the tokenizer and the config too, and has an audit of its own.
    is_gguf: bool = False
    # Whether `Loading.defaults` can change its answers, and what to do if those defaults lose too much.
    rounds_by_default: bool = False
    defaults_cure: str = ""
    # Whether its defaults choose other kernels of the same precision, which are then held to the usual limits.
    defaults_keep_precision: bool = False
    # If it is not what will serve the files: the part of serving that it leaves unchecked. It is then never timed.
    stands_in_for: str = ""

    @abstractmethod
    def inspect(self, file: Path, loading: Loading) -> Graph:
        """Return a graph's ports, weights and operators, without running it."""

    @abstractmethod
    def load(self, file: Path, loading: Loading) -> Session:
        """Return a graph that is ready to run."""

    @property
    def built_in(self) -> bool:
        """Whether it comes with exportgate, as opposed to being a user's own."""
        return type(self).__module__.startswith("exportgate.")

    @property
    def serving(self) -> tuple[str, ...]:
        """The distributions whose release decides how fast it is."""
        return tuple(name for name in self.requires if name != "onnx")

    def obstacle(self) -> str | None:
        """Return a sentence that says what is not installed and how to install it, or None if nothing is absent."""
        return libraries.advice(f"Running {self.suffix} files", self.requires, self.extra)

    def device_obstacle(self) -> str | None:
        """Return a sentence that says why this machine's hardware cannot run it and what to do, or None if it can."""
        return None
