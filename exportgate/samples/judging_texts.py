"""The text that a language model is scored on, by kind. Nothing may calibrate on it."""

from exportgate.samples.sample_file import SampleFile

_FILE = SampleFile("judging_texts")

# English prose on everyday subjects.
EVERYDAY = _FILE.read("everyday", tuple[str, ...])

# English prose on science, engineering and computing.
TECHNICAL = _FILE.read("technical", tuple[str, ...])

# Source code and data, in many languages.
CODE = _FILE.read("code", tuple[str, ...])

# The user and the assistant take turns. A model with a chat template gets them through it.
CONVERSATIONS = _FILE.read("conversations", tuple[tuple[str, ...], ...])

# Prose in other languages.
MULTILINGUAL = _FILE.read("multilingual", tuple[str, ...])


def transcript(turns: tuple[str, ...]) -> str:
    """Return a conversation as plain text, for a model that has no chat template."""
    lines = []
    for number, turn in enumerate(turns):
        speaker = "Assistant" if number % 2 else "User"
        lines.append(f"{speaker}: {turn}\n")
    return "".join(lines)


# The texts of each kind, under the name that reports and baselines give it.
KINDS = {
    "prose": EVERYDAY,
    "technical": TECHNICAL,
    "code": CODE,
    "chat": tuple(map(transcript, CONVERSATIONS)),
    "scripts": MULTILINGUAL,
}
