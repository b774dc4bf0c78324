"""Connectionist temporal classification (CTC): a token or a blank for each frame of a recording."""

from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, word_digests
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.heads.generation import Transcript
from exportgate.tasks.tokenizing import tokenizer_of

# The names under which wav2vec 2.0 and its relatives keep their encoder's weights.
_ENCODER_NAMES = (
    "wav2vec2",
    "wav2vec2_bert",
    "wav2vec2_conformer",
    "data2vec_audio",
    "hubert",
    "sew",
    "sew_d",
    "unispeech",
    "unispeech_sat",
    "wavlm",
)


class CtcTranscript(Transcript):
    """A transcript that is read off an encoder's frames, with no decoder."""

    # Only training reads this weight, and many checkpoints have none.
    unused_weights = tuple(f"{name}.masked_spec_embed" for name in _ENCODER_NAMES)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "logits", holds_logits=True),))

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        # Such a model's tokenizer joins repeats and drops blanks.
        return str(tokenizer_of(checkpoint).decode(answer.logits.argmax(1).tolist()))

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        text = self.in_words(facts, answer)
        return OutputFingerprint(label, text, transcript=word_digests(text))
