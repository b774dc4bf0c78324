"""The reference's answers in the store, a file for each, where a model's other targets and later runs find them."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError, Refused, WorkerLost
from exportgate.core.precision import EXACT
from exportgate.core.quantities import counted
from exportgate.metrics.answer import Answer
from exportgate.pipelines.token_plan import LONGEST_STEP
from exportgate.plan.planning import StoredRequest
from exportgate.plan.probe_requests import Feed, ReplyLogits
from exportgate.plan.request import AnyRequest
from exportgate.plan.sides import ReferenceSide
from exportgate.run.answer_files import load_result
from exportgate.run.answering import store_from_shared_passes, store_jointly, store_one, store_side_by_side
from exportgate.run.loaded_models import reference_failure
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.steps import CellContext
from exportgate.workers.worker import Worker

_UNREADABLE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
# Probes of up to this many tokens take little memory, and are answered side by side.
_FEW_TOKENS = 300
# So is any text of up to LONGEST_STEP tokens, for a decoder whose longest step has up to this many logits.
_FEW_LOGITS = 2**26


class StoredAnswers:
    """The answers of one model's reference and twins. Each side has a folder in the store."""

    def __init__(self, context: CellContext, model: PreparedModel, files_digest: str | None) -> None:
        """`files_digest` is that of the artifact, whose weights an exact twin holds."""
        self._context = context
        self._model = model
        self._files_digest = files_digest
        # The name of each side's folder, and the file of each request.
        self._keys: dict[ReferenceSide, str] = {}
        self._paths: dict[StoredRequest, Path] = {}
        # The answer with the most whole logits, which is that to natural text. Several checks read it.
        self._largest: tuple[StoredRequest, Answer] | None = None

    @property
    def needs(self) -> list[str]:
        """The entries of the store that it has used."""
        return [f"answers/{key}" for key in self._keys.values()]

    def has(self, request: StoredRequest) -> bool:
        """Return whether an answer's file exists. Whether it is whole shows only when it is read."""
        return self._path(request).exists()

    def read(self, request: StoredRequest) -> Any:
        """Return a stored answer. One that is absent or fails its checksum raises KeyError, and is worked out again."""
        if self._largest and self._largest[0] == request:
            return self._largest[1]
        path = self._path(request)
        try:
            result = load_result(request, path)
        except _UNREADABLE:
            path.unlink(missing_ok=True)
            raise KeyError(request) from None
        if isinstance(result, Answer) and (not self._largest or result.logits.size > self._largest[1].logits.size):
            self._largest = request, result
        return result

    def fill(self, worker: Worker, requests: Sequence[StoredRequest]) -> dict[AnyRequest, Exception]:
        """Have a loaded side store its answers to some requests. Return the errors of those that it cannot answer."""
        paths = {request: self._path(request) for request in requests}
        launcher = self._context.launcher
        doing = _asking(requests)
        # A diagnosis asks a hundred times, for a probe or two.
        if len(requests) > 2:
            launcher.tell(doing)
        with launcher.counting(doing, lambda: sum(path.exists() for path in paths.values()), len(paths)):
            self._fill_together(worker, {request: path for request, path in paths.items() if not path.exists()})
            return self._fill_one_by_one(worker, paths)

    def _fill_together(self, worker: Worker, paths: Mapping[StoredRequest, Path]) -> None:
        """Store the answers that are quicker to work out together.

        An error is dropped. What it leaves undone is tried alone, which shows the probe at fault.
        """
        shared = {request: path for request, path in paths.items() if isinstance(request, Feed) and request.shared}
        own = {request: path for request, path in paths.items() if request not in shared}
        if self._takes_joint_passes():
            joint = {request: path for request, path in own.items() if _can_join(request)}
            _attempt(worker, store_jointly, joint, shared)
            return
        small = {request: path for request, path in own.items() if self._is_small(request)}
        if small:
            _attempt(worker, store_side_by_side, small)
        if shared:
            _attempt(worker, store_from_shared_passes, shared)

    def _takes_joint_passes(self) -> bool:
        """Return whether it is a streamed decoder of text that keeps nothing of a call outside that call's cache."""
        source = self._model.source
        facts, checkpoint = source.facts, source.checkpoint
        if not source.is_streamed or not facts.decoder or facts.encoder or facts.vision:
            return False
        has_own_code = checkpoint.trust_remote_code or bool(checkpoint.model_class)
        return not has_own_code and not facts.decoder.replaces_state

    def _fill_one_by_one(self, worker: Worker, paths: Mapping[StoredRequest, Path]) -> dict[AnyRequest, Exception]:
        """Store each answer that is still missing, in a call of its own. Return the errors, by request."""
        errors: dict[AnyRequest, Exception] = {}
        for request, path in paths.items():
            error = None if path.exists() else _attempt(worker, store_one, request, path)
            if isinstance(error, Refused):
                errors[request] = reference_failure(request, error)
            elif error:
                errors[request] = error
        return errors

    def _is_small(self, request: StoredRequest) -> bool:
        """Return whether a request takes so little memory that several may be answered at once."""
        facts = self._model.source.facts
        size = request.probe.size
        if _is_long_forced_reply(request):
            return False
        if facts.decoder and not facts.encoder and not facts.vision and size <= LONGEST_STEP:
            return size <= _FEW_TOKENS or LONGEST_STEP * facts.decoder.vocabulary <= _FEW_LOGITS
        return size <= _FEW_TOKENS

    def _path(self, request: StoredRequest) -> Path:
        if request not in self._paths:
            assert isinstance(request.side, ReferenceSide)
            folder = self._context.store.area("answers") / self._key(request.side)
            kind = "shared" if isinstance(request, Feed) and request.shared else type(request).__name__.lower()
            if isinstance(request, Feed) and request.draft:
                kind = f"draft-{value_digest(request.draft)}"
            self._paths[request] = folder / f"{request.probe.digest()}.{kind}.npz"
        return self._paths[request]

    def _key(self, side: ReferenceSide) -> str:
        """Return the name of a side's folder: a digest of all that its answers depend on, but for the probes."""
        if side not in self._keys:
            model = self._model
            weights = self._files_digest if side.exact_weights else None
            self._keys[side] = value_digest([model.identity, asdict(side), model.code, _own_code(), weights])
        return self._keys[side]


def _can_join(request: StoredRequest) -> bool:
    """Return whether a request is to be answered in joint passes."""
    assert isinstance(request.side, ReferenceSide)
    # Taps and mistakes change the model, which would show in the other requests' answers.
    changes_model = request.side.taps or bool(request.probe.mistake)
    return not changes_model and not _is_long_forced_reply(request)


def _is_long_forced_reply(request: StoredRequest) -> bool:
    """Return whether it is a server's long prompt. Those are quicker one by one, on the cache of their common start."""
    plan = request.probe.plan
    is_forced = isinstance(request, ReplyLogits) and plan is not None and not plan.generate
    return is_forced and request.probe.size > _FEW_TOKENS


def _asking(requests: Sequence[StoredRequest]) -> str:
    """Return what is being done, in words for a user who knows nothing of twins."""
    side = requests[0].side
    assert isinstance(side, ReferenceSide)
    borrowed = []
    if side.exact_weights:
        borrowed.append("weights")
    if side.rounding != EXACT:
        borrowed.append("rounding")
    doing = f"running {counted(len(requests), 'input')} in PyTorch"
    return f"{doing}, with the artifact's {' and '.join(borrowed)}" if borrowed else doing


def _attempt(worker: Worker, store: Any, *arguments: object) -> GateError | Refused | None:
    """Call a function that stores answers, and return the error that it ends in."""
    try:
        worker.call("running the reference", store, *arguments)
    except WorkerLost:
        raise
    except (GateError, Refused) as error:
        return error
    return None


@cache
def _own_code() -> str:
    """Return a digest of the code that makes the answers, beyond that which the model's own key covers."""
    return code_digest(Path(__file__))
