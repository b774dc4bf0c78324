"""Traces a user's own module, and says where in its code a trace would bake in a branch or a size."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from exportgate.core.errors import GateError
from exportgate.inputs.arrays import read_arrays
from exportgate.make.target import Job, traits_of
from exportgate.make.tracing.stages import PipelineGraphs
from exportgate.make.tracing.to_onnx import capture, convert
from exportgate.make.tracing.traceable import Traceable, make_traceable, static_sizes
from exportgate.models.module.code_paths import CodePath, follow
from exportgate.models.module.source import ModuleSource
from exportgate.pipelines.module_calling import ModuleCaller, Tensors
from exportgate.pipelines.module_facts import BATCH
from exportgate.pipelines.module_feeds import resized_rows
from exportgate.sources.user_code import describe_error, place_of

# The size of each free axis, by its name.
Sizes = Mapping[str, int]

# How torch.export 2.13 names an input's axis when it complains that the code has fixed it.
_FIXED_AXIS = re.compile(r"\['tensors'\]\[(\d+)\]\.size\(\)\[(\d+)\][^\n]*constant \((\d+)\)")
# A size just outside the range that a trace holds for is tried if the inputs then have no more values than this.
_MOST_VALUES_TRIED = 20_000_000
_MOST_TRIED = 8200


def trace_module(module: torch.nn.Module, job: Job) -> PipelineGraphs:
    """Return the module's one graph."""
    assert isinstance(job.source, ModuleSource)
    tracer = _ModuleTracer(module, job.source)
    static_shape = traits_of(job.options).static_shape
    sizes = static_sizes(static_shape, list(tracer.words)) if static_shape else tracer.example_sizes()
    traceable = tracer.traceable(sizes)
    if static_shape:
        traceable = replace(traceable, axes={})

    # Without these, torch.export 2.13 unrolls nn.LSTM and nn.GRU, and so fixes the length of their input.
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        program = tracer.capture(traceable)
        if not static_shape:
            tracer.require_no_branch_on_sizes(program, traceable, sizes)
        traced = convert(program, traceable, job.options["opset"])
    return PipelineGraphs({"model.onnx": traced.model}, {"model.onnx": traced.module_outputs})


@dataclass(frozen=True)
class _ModuleTracer:
    module: torch.nn.Module
    source: ModuleSource

    @property
    def words(self) -> dict[str, str]:
        """Each free size in words, by its name, starting with the batch."""
        return {BATCH: "the batch", **{axis.name: axis.in_words for axis in self.source.module.free_axes}}

    def example_sizes(self) -> dict[str, int]:
        """Return the sizes to trace at. None is 1, which torch.export would fix, and the batch's is like no other."""
        facts = self.source.module
        sizes = {}
        for axis in facts.free_axes:
            sizes[axis.name] = next(size for size in (axis.usual, *axis.sizes) if size > 1)
        taken = {*sizes.values(), *(size for tensor in facts.inputs.values() for size in tensor.axes)}
        return {BATCH: next(size for size in range(2, 100) if size not in taken), **sizes}

    @torch.no_grad()
    def traceable(self, sizes: Sizes) -> Traceable:
        facts = self.source.module
        ports = facts.inputs | facts.outputs
        caller = ModuleCaller(self.module, facts.inputs)
        try:
            traceable, _ = make_traceable(self.module, caller, self._inputs(sizes), lambda name: ports[name].free)
        except Exception as error:
            raise GateError(f"the module fails at the sizes {dict(sizes)}: {describe_error(error)}.") from None
        # The call may have changed its inputs in place.
        return replace(traceable, example=self._inputs(sizes))

    def capture(self, traceable: Traceable) -> Any:
        """Return torch.export's program, or raise a GateError that names what in the module's code prevents one."""
        try:
            return capture(traceable)
        except GuardOnDataDependentSymNode as error:
            raise GateError(
                f"its forward branches on a tensor's values{place_of(error)}, and a trace would bake in the branch "
                "that its example takes. Write that with torch.where or torch.cond."
            ) from None
        except Exception as error:
            fixed = _FIXED_AXIS.search(str(error))
            if fixed is None:
                raise GateError(f"torch.export cannot trace the module: {describe_error(error)}.") from None
            input_number, axis, size = map(int, fixed.groups())
            name = traceable.axes[list(traceable.example)[input_number]][axis]
            cure = "set static_shape" if name == BATCH else "take it out of `dynamic`"
            raise GateError(
                f"a trace would bake in a size of {size} for {self.words[name]}. Its forward makes a Python number of "
                f"that size, as int(), len() and range() do, or compares it with one. Use the size as it is, or {cure}."
            ) from None

    def require_no_branch_on_sizes(self, program: Any, traceable: Traceable, sizes: Sizes) -> None:
        """Raise if the module goes another way just outside the range of sizes that the trace holds for.

        torch.export narrows that range in silence where the code compares a size, and an ONNX graph has no range.
        """
        traced_path = self._path(sizes)
        for name, size in self._sizes_just_outside(program):
            path = self._path({**sizes, name: size})
            fork = traced_path.fork(path) if traced_path and path else None
            if fork and not self._answers_alike(program, traceable, {**sizes, name: size}):
                raise GateError(
                    f"its forward branches on a size at {fork}, and a trace would bake in one branch: "
                    f"the one for {sizes[name]} on {self.words[name]}, which is wrong for {size}. Write that with "
                    "torch.where or torch.cond, or without the comparison."
                )

    @torch.no_grad()
    def _answers_alike(self, program: Any, traceable: Traceable, sizes: Sizes) -> bool:
        """Return whether the trace answers as the module does. A branch may only be a short cut for one size."""
        try:
            traced = program.module(check_guards=False)(list(self._inputs(sizes).values()))
            torch.testing.assert_close(traced, traceable.module(list(self._inputs(sizes).values())))
        except Exception:
            return False
        return True

    def _sizes_just_outside(self, program: Any) -> list[tuple[str, int]]:
        """Return the name of each free axis with the sizes on either side of its range, where that has an end."""
        examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        inputs = self.source.module.inputs
        found = []
        for tensor, example in zip(inputs.values(), examples[-len(inputs) :], strict=True):
            for axis, name in tensor.free.items():
                symbol = getattr(getattr(example.shape[axis], "node", None), "expr", None)
                if symbol in program.range_constraints:
                    bounds = program.range_constraints[symbol]
                    found.append((name, max(1, int(bounds.lower) - 1)))
                    if bounds.upper < _MOST_TRIED:
                        found.append((name, int(bounds.upper) + 1))
        return list(dict.fromkeys(found))

    @torch.no_grad()
    def _path(self, sizes: Sizes) -> CodePath | None:
        """Return the path of a call at these sizes, or None if the module refuses them or they cost too much."""
        inputs = self._inputs({**sizes, BATCH: 1})
        if sizes[BATCH] * sum(tensor.numel() for tensor in inputs.values()) > _MOST_VALUES_TRIED:
            return None
        inputs = self._inputs(sizes)
        caller = ModuleCaller(self.module, inputs)
        with suppress(Exception):
            return follow(lambda: caller(self.module, inputs))
        return None

    def _inputs(self, sizes: Sizes) -> Tensors:
        assert self.source.inputs
        feeds = resized_rows(read_arrays(self.source.inputs), self.source.module.inputs, range(sizes[BATCH]), sizes)
        return {name: torch.from_numpy(values) for name, values in feeds.items()}
