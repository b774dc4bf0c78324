"""The reference's greedy reply from one pass, given a draft of it, as in speculative decoding.

Generating takes a pass for each token, and a streamed model reads its weights from the disk in every pass. But two
replies are compared only up to the first token in which they differ. So the artifact's own reply serves as the draft.
"""

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.models.graph import recording
from exportgate.models.graph.model import GraphModel
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.probe import Probe


def reply_from_draft(model: GraphModel, prompt: Probe, draft: Tokens) -> Answer:
    """Return the model's greedy reply to a prompt, up to and including the first token that is not the draft's."""
    assert prompt.plan
    assert model.wiring.decoder
    stop_ids = model.wiring.decoder.stop_ids
    pieces = model.logits_in_pieces(prompt.plan.rows[0] + draft[:-1])
    # A long prompt comes in pieces, and the reply may span two. Only their ends are kept, since logits are large.
    ends = [piece[-len(draft) :].copy() for piece in pieces]
    logits = np.concatenate(ends)[-len(draft) :]

    reply = []
    for token, drafted in zip(logits.argmax(-1).tolist(), draft, strict=True):
        reply.append(token)
        if token != drafted or token in stop_ids:
            break
    return recording.generated(prompt.plan, logits[: len(reply)], stopped=reply[-1] in stop_ids)
