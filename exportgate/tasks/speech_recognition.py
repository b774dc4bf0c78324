"""Models that write down speech: with a decoder, as Whisper does, or frame by frame (CTC), as wav2vec 2.0 does."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.ctc import CtcTranscript
from exportgate.tasks.heads.error_rates import WER
from exportgate.tasks.heads.generation import Transcript
from exportgate.tasks.modalities.audio import Speech
from exportgate.tasks.modalities.whole_recordings import WholeRecordings

_NAME = "automatic-speech-recognition"
_CTC_ON_SPECTRA = Task(
    _NAME,
    WholeRecordings("input_features"),
    CtcTranscript(WER),
    auto_classes=("AutoModelForCTC",),
    class_endings=("Wav2Vec2BertForCTC", "ParakeetForCTC", "LasrForCTC", "GraniteSpeech5ForCTC"),
)
_CTC_ON_WAVEFORMS = Task(
    _NAME,
    WholeRecordings("input_values"),
    CtcTranscript(WER),
    auto_classes=("AutoModelForCTC",),
    class_endings=("ForCTC",),
)
TASK = Task(
    _NAME,
    Speech(),
    Transcript(WER),
    auto_classes=("AutoModelForSpeechSeq2Seq",),
    class_endings=("ForCTC",),
    miniatures=("whisper", "wav2vec2"),
    variants=(_CTC_ON_SPECTRA, _CTC_ON_WAVEFORMS),
)
