"""Text embeddings."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.embedding import Embedding
from exportgate.tasks.modalities.text import Text

TASK = Task(
    "feature-extraction",
    Text(),
    Embedding(),
    # For T5 and its like, the first is the encoder without the decoder.
    auto_classes=("AutoModelForTextEncoding", "AutoModel"),
    class_endings=("EncoderModel", "ForMaskedLM", "ForPreTraining"),
    miniatures=("bert",),
)
