"""Makes the recordings that judge and those that calibrate, where they are missing, from their sentences.

The voice is Piper's en_US-ljspeech-medium, which was trained on the public-domain LJ Speech data. It needs espeak-ng.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

from exportgate.samples import calibration_recordings, calibration_texts, recordings
from exportgate.samples.texts import SPOKEN
from exportgate.workers import telemetry  # noqa: F401

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_RATE = 16000


def main() -> None:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    voice = onnxruntime.InferenceSession(hf_hub_download("rhasspy/piper-voices", _VOICE))
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{_VOICE}.json")).read_bytes())
    table = {sound: ids[0] for sound, ids in config["phoneme_id_map"].items()}
    sets = {recordings.FOLDER: SPOKEN, calibration_recordings.FOLDER: calibration_texts.SPOKEN}
    files = {folder / f"{n:02}.flac": text for folder, texts in sets.items() for n, text in enumerate(texts, 1)}
    for file, text in ((file, text) for file, text in files.items() if not file.exists()):
        clauses = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", text], text=True).splitlines()
        sounds = ", ".join(map(str.strip, clauses)) + text[-1]
        ids = [*(id for sound in f"^{sounds}" if sound in table for id in (table[sound], table["_"])), table["$"]]
        feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
        (wave,) = voice.run(None, feeds | {"scales": np.array([0.667, 1.0, 0.8], np.float32)})
        wave = soxr.resample(wave.ravel(), config["audio"]["sample_rate"], _RATE)
        # Ten bits are plenty for speech, and halve the files.
        soundfile.write(file, (wave / abs(wave).max() * 460).round().astype(np.int16) * 64, _RATE)


if __name__ == "__main__":
    main()
