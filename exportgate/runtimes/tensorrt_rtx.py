"""How TensorRT for RTX gets its kernels, which it compiles as an engine runs. Unverified: it has never run on a GPU.

By default it runs general fallback kernels for a new shape, and swaps in specialised ones when it has compiled them.
So a server may answer with either, and which one depends on timing. Each kind is therefore checked by itself: the
fallback kernels in `test_runtime_defaults`, and the specialised kernels in every other check.
"""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from exportgate.core.files import replacing
from exportgate.runtimes.base import Loading


def is_for_rtx(trt: Any) -> bool:
    """Return whether the module is TensorRT for RTX, as opposed to standard TensorRT."""
    return hasattr(trt, "ComputeCapability")


class Kernels:
    """The runtime configuration of one engine, with the file that keeps its specialised kernels between loads."""

    def __init__(self, trt: Any, engine: Any, engine_file: Path, loading: Loading) -> None:
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        self.kind = "fallback" if loading.defaults else "specialised"
        self.config = engine.create_runtime_config()
        self.config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.NONE if loading.defaults else strategies.EAGER
        )
        self._seen_shapes: set[Hashable] = set()
        self._file: Path | None = None
        if loading.kernels and not loading.defaults:
            self._file = loading.kernels / engine_file.with_suffix(".cache").name
            self._cache = self.config.create_runtime_cache()
            if self._file.is_file():
                # TensorRT leaves the cache empty if the file is damaged, or is from another GPU or driver.
                self._cache.deserialize(self._file.read_bytes())
            self.config.set_runtime_cache(self._cache)

    def keep(self, shapes: Hashable) -> None:
        """Save the kernels after a call, if its inputs' shapes are new. A worker may be ended at any time."""
        if self._file is None or shapes in self._seen_shapes:
            return
        self._seen_shapes.add(shapes)
        compiled = memoryview(self._cache.serialize())
        if not self._file.is_file() or compiled.nbytes != self._file.stat().st_size:
            with replacing(self._file) as temporary:
                temporary.write_bytes(compiled)
