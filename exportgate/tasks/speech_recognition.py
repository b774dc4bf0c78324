"""Models that write down speech with a decoder, as Whisper does."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.generation import WER, Reply
from exportgate.tasks.modalities.audio import Speech

TASK = Task(
    "automatic-speech-recognition",
    Speech(),
    Reply(WER),
    auto_classes=("AutoModelForSpeechSeq2Seq",),
    miniatures=("whisper",),
)
