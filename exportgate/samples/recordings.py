"""The speech that a model is scored on. benchmarks/record_speech.py makes it from `texts.SPOKEN`."""

from pathlib import Path

FOLDER = Path(__file__).parent / "data" / "recordings"
