"""Any `torch.nn.Module` of the user's own: tensors go in, and tensors come out."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.tensor_outputs import TensorOutputs
from exportgate.tasks.modalities.array_rows import ArrayRows

# transformers does not load it, so it has no auto class.
TASK = Task("tensors", ArrayRows(), TensorOutputs(), auto_classes=())
