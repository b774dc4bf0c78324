"""Models that write down speech: with a decoder, as Whisper does, or frame by frame (CTC), as wav2vec 2.0 does."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.generation import WER, Reply
from exportgate.tasks.heads.transcript import Frames
from exportgate.tasks.modalities.audio import Speech
from exportgate.tasks.modalities.recordings import Recordings

_NAME, _CTC = "automatic-speech-recognition", ("AutoModelForCTC",)
_OF_SPECTRA = ("Wav2Vec2BertForCTC", "ParakeetForCTC", "LasrForCTC", "GraniteSpeech5ForCTC")
TASK = Task(
    _NAME,
    Speech(),
    Reply(WER),
    auto_classes=("AutoModelForSpeechSeq2Seq",),
    class_endings=("ForCTC",),
    miniatures=("whisper", "wav2vec2"),
    variants=(
        Task(_NAME, Recordings("input_features"), Frames(WER), _CTC, class_endings=_OF_SPECTRA),
        Task(_NAME, Recordings("input_values"), Frames(WER), _CTC, class_endings=("ForCTC",)),
    ),
)
