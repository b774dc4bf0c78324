"""The loaded graphs of an export, or of the reference, with what every stage does with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from exportgate.core.arrays import Array, DeviceArray
from exportgate.core.errors import Refused, summarise
from exportgate.models.graph.ports import GraphPorts
from exportgate.pipelines.probe import Probe, Tampering
from exportgate.pipelines.transforms import as_logits, transformed
from exportgate.runtimes.base import Session

# Inputs by our names.
Feeds = Mapping[str, Array]
# What a runtime returned, untouched and by the graph's own names. It may still be on a device.
Returned = Mapping[str, DeviceArray]
# By a graph's role, then by module: the name of that module's output among the graph's outputs.
Taps = Mapping[str, Mapping[str, str]]
# How the name of a module's output begins. PyTorch returns each under that name itself.
MODULE_PREFIX = "module "


def run_session(session: Session, feeds: Mapping[str, DeviceArray]) -> Returned:
    """Run a graph on inputs that have its own names. Whatever the runtime raises is a refusal of those inputs."""
    try:
        return session.run(feeds)
    except Exception as error:
        raise Refused(f"the runtime raised {summarise(error, 300)}") from error


@dataclass(frozen=True)
class LoadedGraphs:
    """The sessions of one side of a comparison, by role."""

    sessions: Mapping[str, Session]
    taps: Taps
    # The reference applies the transforms that an artifact has baked in, and is never tampered with.
    is_reference: bool

    def run(self, ports: GraphPorts, values: Feeds) -> Returned:
        """Run a graph on those of the values that it takes."""
        feeds = {name: np.ascontiguousarray(values[ours], port.dtype) for ours, (name, port) in ports.inputs.items()}
        return run_session(self.sessions[ports.role], feeds)

    def for_timing(self) -> "LoadedGraphs":
        """Return the same graphs, in sessions that run as they would in service."""
        return replace(self, sessions={role: session.for_timing() for role, session in self.sessions.items()})

    def module_outputs(self, role: str, returned: Returned) -> dict[str, Array]:
        """Return the output of each module that a graph was loaded to show, from what one call returned."""
        names = self.taps.get(role)
        if not names:
            names = {name: name for name in returned if name.startswith(MODULE_PREFIX)}
        to_host = self.sessions[role].to_host
        return {module: to_host(returned[name]) for module, name in names.items() if name in returned}

    def tampering(self, probe: Probe) -> Tampering | None:
        """Return the change that a diagnosis makes to this side's inputs for a probe, if there is one."""
        return None if self.is_reference else probe.tampering

    def as_compared(self, probe: Probe, name: str, values: Array) -> Array:
        """Return an output in the form in which the two sides are compared.

        If the artifact has a transform such as softmax baked in, the reference's output goes through it too, and both
        are then put back on the scale of logits. Any other output stays as it is.
        """
        transform = dict(probe.transforms).get(base_name(name))
        if transform is None:
            return values
        if self.is_reference:
            values = transformed(transform, values)
        return as_logits(transform, values)


def base_name(output: str) -> str:
    """Return an output's name without the colon and description that mark a deliberately wrong variant of it."""
    return output.partition(":")[0]
