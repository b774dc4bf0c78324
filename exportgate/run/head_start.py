"""Has the reference answer while the model is being exported, since tracing keeps only one core busy.

The artifact does not exist yet, so its probes are those that its target promises. If it turns out to take others, or if
anything goes wrong here, the planned round does what is missing and reports the error.
"""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Self

from exportgate.core import hardware
from exportgate.core.errors import GateError, NotApplicable, Refused
from exportgate.core.precision import BITS
from exportgate.core.threads import threads
from exportgate.make.target import Target, traits_of
from exportgate.plan.claims import Claim
from exportgate.plan.pairing import LARGE_MODEL
from exportgate.plan.planning import StoredRequest, make_plan
from exportgate.plan.sides import REFERENCE
from exportgate.run.drawing import has_sentence_modules, plain_setup
from exportgate.run.loaded_models import load_reference
from exportgate.run.opening import promised_limits
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.steps import CellContext
from exportgate.run.stored_answers import StoredAnswers
from exportgate.tasks.heads.sentence_modules import OUTPUT
from exportgate.workers.worker import Worker, uncounted


class HeadStart:
    """A block around an export. At its end the reference has answered, unless the export has failed."""

    def __init__(self, context: CellContext, model: PreparedModel, claims: Mapping[str, Claim]) -> None:
        # pytest's capture must not be touched from two threads. Time that overlaps counts once against the time-out.
        quiet = replace(context.launcher, tell=lambda message: None, heartbeat=None, counting=uncounted, spent=[])
        self._context = replace(context, launcher=quiet)
        self._launcher = context.launcher
        self._model = model
        self._claims = claims
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._worker is None:
            return
        try:
            if error is None and self._thread.is_alive():
                self._launcher.tell("running the reference")
                started = time.monotonic()
                self._thread.join()
                self._launcher.spent.append(time.monotonic() - started)
        finally:
            self._worker.close()

    def begin(self) -> None:
        """Start the reference, if it has not started and there is room for it. This is called when tracing starts."""
        if self._worker is None and self._has_room() and any(claim.groups for claim in self._claims.values()):
            self._worker = Worker(self._context.launcher)
            self._thread.start()

    def _has_room(self) -> bool:
        """Return whether the reference may run beside the export: the model is small, and a core is to spare."""
        cores = self._context.run_config.threads or threads() or hardware.cores()
        is_small = self._model.source.facts.parameters.needed <= LARGE_MODEL
        # A GPU target may turn out to have no device, and then nothing is asked.
        return cores > 1 and is_small and not self._context.cell.gpu

    def _answer(self) -> None:
        """Have the reference store its answers to the likely requests. This runs in the thread."""
        assert self._worker
        stored = StoredAnswers(self._context, self._model, files_digest=None)
        with suppress(GateError, NotApplicable, Refused, OSError):
            missing = [request for request in self._likely_requests() if not stored.has(request)]
            if missing:
                self._worker.hold("loading the reference", load_reference, self._model.source, REFERENCE, ())
                stored.fill(self._worker, missing)

    def _likely_requests(self) -> list[StoredRequest]:
        """Return what the plan will ask of the source itself, if the artifact is as its target promises."""
        target, source = self._context.cell.target, self._model.source
        assert isinstance(target, Target)
        pipeline = source.task.pipeline
        limits = promised_limits(target, source.task.name)
        traits = replace(traits_of(target.settings), takes_positions=pipeline.encoder is None)
        if has_sentence_modules(source) and OUTPUT not in traits.outputs:
            traits = replace(traits, outputs=(*traits.outputs, OUTPUT))
        if traits.static_shape or traits.cache is False:
            # Only its graphs say what limits it then has.
            return []

        setup = plain_setup(self._context, self._model, limits, traits)
        claims = self._claims
        if BITS[target.precision.name] <= 8:
            # On a quantised artifact, those claims ask the exact twin, which needs the artifact's weights.
            claims = {name: claim for name, claim in claims.items() if not claim.needs_exact_twin}
        return [request for request in make_plan(claims, setup).of_the_reference if request.side == REFERENCE]
