"""The ways in which a loaded reference works through its requests. These run in its worker.

Each answer goes straight to its file, since answers are large.
"""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from exportgate.core.errors import Refused
from exportgate.core.precision import EXACT
from exportgate.metrics.answer import Answer
from exportgate.models.pytorch.reference import ReferenceModel
from exportgate.models.pytorch.shared_passes import SharedPasses
from exportgate.pipelines.token_plan import LONGEST_STEP, Row
from exportgate.plan.planning import StoredRequest
from exportgate.plan.probe_requests import Feed
from exportgate.plan.sides import ReferenceSide
from exportgate.run.answer_files import save_result
from exportgate.workers.forking import attempt_in_copies


def store_one(reference: ReferenceModel, request: StoredRequest, path: Path) -> None:
    """Store the answer to one request, or raise the reason why there is none."""
    result = request.ask(reference)
    is_the_source = isinstance(request.side, ReferenceSide) and request.side.rounding == EXACT
    if request.probe.tentative and is_the_source and isinstance(result, Answer) and not result.is_finite:
        raise Refused("its output is not finite")
    save_result(result, path)


def store_side_by_side(reference: ReferenceModel, paths: Mapping[StoredRequest, Path]) -> None:
    """Store the answers in forked copies of this worker, where that is possible. Any of them may be left undone."""
    # Otherwise each copy would run the vision encoder on the same images.
    reference.loop.encode_images(request.probe for request in paths)
    longest_first = sorted(paths, key=lambda request: -request.probe.size)
    attempt_in_copies([partial(store_one, reference, request, paths[request]) for request in longest_first])


def store_from_shared_passes(reference: ReferenceModel, paths: Mapping[Feed, Path]) -> None:
    """Store answers that are cut from a few passes over the longest sequences."""
    _store_cuts(reference, SharedPasses([request.probe for request in paths]), paths)


def store_jointly(reference: ReferenceModel, own: Mapping[StoredRequest, Path], shared: Mapping[Feed, Path]) -> None:
    """Store the answers of a streamed decoder, whose passes all go through it together. Any may be left undone.

    The `own` requests need passes of their own, and the `shared` ones are cut from passes over the longest sequences.
    """
    from exportgate.models.pytorch.joint_passes import Job, attempt_jointly

    passes = SharedPasses([request.probe for request in shared])

    # Each job makes its own reference, so that its cache is freed when it ends.
    def make_pass(sequence: Row) -> None:
        passes.run(reference.on_same_weights().loop, sequence)

    def answer(request: StoredRequest) -> None:
        store_one(reference.on_same_weights(), request, own[request])

    jobs = []
    for sequence in passes.missing:
        jobs.append(Job(partial(make_pass, sequence), len(sequence), steps=math.ceil(len(sequence) / LONGEST_STEP)))
    for request in own:
        plan = request.probe.plan
        assert plan
        has_draft = isinstance(request, Feed) and len(request.draft) > 0
        steps = len(plan.steps) if has_draft else len(plan.steps) + plan.generate
        jobs.append(Job(partial(answer, request), plan.size + plan.generate, steps))
    attempt_jointly(reference.model, jobs)
    _store_cuts(reference, passes, shared)


def _store_cuts(reference: ReferenceModel, passes: SharedPasses, paths: Mapping[Feed, Path]) -> None:
    """Make the passes that are missing, and store each answer that is cut from them."""
    for sequence in passes.missing:
        passes.run(reference.loop, sequence)
    for request, path in paths.items():
        passes.answer(reference.loop, request.probe).save(path)
