"""What tells these tasks apart."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Kind:
    name: str
    reads: Literal["text", "lines", "pictures", "speech"]
    head: Literal["decoder", "classifier", "none"]
    auto_class: str
    # The rate of errors that its transcripts are scored by.
    error_rate: str | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The encoder's, the main one first."""
        if self.reads == "text":
            return "input_ids", "attention_mask", "token_type_ids"
        return ("input_features",) if self.reads == "speech" else ("pixel_values",)

    @property
    def output(self) -> str:
        return "logits" if self.head == "classifier" else "last_hidden_state"


KINDS = {
    kind.name: kind
    for kind in (
        Kind("image-to-text", "lines", "decoder", "AutoModelForImageTextToText", "cer"),
        Kind("text2text-generation", "text", "decoder", "AutoModelForSeq2SeqLM"),
        Kind("automatic-speech-recognition", "speech", "decoder", "AutoModelForSpeechSeq2Seq", "wer"),
        Kind("feature-extraction", "text", "none", "AutoModel"),
        Kind("text-classification", "text", "classifier", "AutoModelForSequenceClassification"),
        Kind("image-classification", "pictures", "classifier", "AutoModelForImageClassification"),
    )
}
