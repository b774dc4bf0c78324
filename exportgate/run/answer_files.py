"""The file in which one of the reference's answers is stored."""

from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.files import replacing
from exportgate.metrics.answer import FORMAT, Answer
from exportgate.metrics.odds import Odds
from exportgate.metrics.top_tokens import TopTokens
from exportgate.plan.planning import StoredRequest
from exportgate.plan.probe_requests import Feed, NextTokenOdds, ReplyLogits, TokenLosses


def load_result(request: StoredRequest, path: Path) -> Any:
    """Return what `save_result` wrote for a request."""
    if isinstance(request, Feed):
        return Answer.load(path)
    if isinstance(request, NextTokenOdds):
        return Odds.load(path)
    if isinstance(request, ReplyLogits):
        return TopTokens.load(path)
    with np.load(path) as file:
        if isinstance(request, TokenLosses):
            return file["losses"]
        return {name: file[name] for name in file if name != "format"}


def save_result(result: Any, path: Path) -> None:
    """Write the result of a stored request to an .npz file."""
    if isinstance(result, Answer | Odds | TopTokens):
        result.save(path)
        return
    arrays = result if isinstance(result, dict) else {"losses": result}
    with replacing(path) as temporary:
        np.savez(temporary, allow_pickle=False, format=FORMAT, **arrays)
