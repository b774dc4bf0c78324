"""The text that quantisers calibrate on. None of it may be among the texts that judge."""

from exportgate.samples.sample_file import SampleFile

_FILE = SampleFile("calibration_texts")

# English prose on everyday subjects.
EVERYDAY = _FILE.read("everyday", tuple[str, ...])

# English prose on science, engineering, law and computing.
TECHNICAL = _FILE.read("technical", tuple[str, ...])

# Source code and data, in many languages.
CODE = _FILE.read("code", tuple[str, ...])

# Conversations in which the user and the assistant take turns.
DIALOGUES = _FILE.read("dialogues", tuple[tuple[str, ...], ...])

# Prose in other languages.
LANGUAGES = _FILE.read("languages", tuple[str, ...])

# Sentences to be printed as lines, and to be spoken.
SPOKEN = _FILE.read("spoken", tuple[str, ...])
