"""The speech that quantisers calibrate on. benchmarks/record_speech.py makes it from `calibration_texts.SPOKEN`."""

from pathlib import Path

FOLDER = Path(__file__).parent / "data" / "calibration_recordings"
