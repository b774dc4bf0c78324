"""CTC: a token or a blank for each frame of a recording."""

from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, word_digests
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.heads.finder import tokenizer_of
from exportgate.tasks.heads.generation import Reply

_FAMILY = "wav2vec2 wav2vec2_bert wav2vec2_conformer data2vec_audio hubert sew sew_d unispeech unispeech_sat wavlm"


class Frames(Reply):
    # Only training reads it, and many checkpoints have none.
    unused_weights = tuple(f"{name}.masked_spec_embed" for name in _FAMILY.split())

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", holds_logits=True),))

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        """Such a model's tokenizer joins repeats and drops blanks."""
        return str(tokenizer_of(checkpoint).decode(answer.logits.argmax(1).tolist()))

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        said = self.says(facts, answer)
        return OutputFingerprint(label, said, transcript=word_digests(said))
