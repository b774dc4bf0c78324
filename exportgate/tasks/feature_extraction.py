"""Text embeddings."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.sentence_embedding import SentenceEmbedding
from exportgate.tasks.modalities.sentences import Sentences

TASK = Task(
    "feature-extraction",
    Sentences(),
    SentenceEmbedding(),
    # For T5 and its like, the first is the encoder without the decoder.
    auto_classes=("AutoModelForTextEncoding", "AutoModel"),
    class_endings=("EncoderModel", "ForMaskedLM", "ForPreTraining"),
    miniatures=("bert",),
)
