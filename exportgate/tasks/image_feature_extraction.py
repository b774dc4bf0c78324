"""Image embeddings, as DINOv2 makes them."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.image_vectors import ImageEmbedding
from exportgate.tasks.modalities.images import Images

TASK = Task(
    "image-feature-extraction",
    Images(),
    ImageEmbedding(),
    auto_classes=("AutoModel",),
)
