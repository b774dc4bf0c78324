"""A checkpoint's tokenizer, for modalities and heads. Importing this does not import transformers."""

from typing import TYPE_CHECKING

from exportgate.core.errors import GateError
from exportgate.sources.checkpoint import Checkpoint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def tokenizer_of(checkpoint: Checkpoint) -> "PreTrainedTokenizerBase":
    """Return the tokenizer in a checkpoint's folder, or None if it has none. This runs in a worker."""
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer: PreTrainedTokenizerBase = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    return tokenizer


def refuse_unknown_ids(largest_id: int, vocabulary: int) -> None:
    """Raise an error if the tokenizer has made an id that is outside the model's vocabulary."""
    if largest_id >= vocabulary:
        raise GateError(f"The tokenizer has more than the model's {vocabulary} tokens. Save the two together.")
