"""Text for the tasks that ordinary sentences do not exercise."""

from exportgate.samples.sample_file import SampleFile

_FILE = SampleFile("task_texts")

# Sentences with people, places, organisations and other names, of one token and of several.
NAMED = _FILE.read("named", tuple[str, ...])

# The index of a paragraph of texts.PASSAGE, and a question that it answers.
QUESTIONS = _FILE.read("questions", tuple[tuple[int, str], ...])

# What the drawn images may be taken for.
LABELS = _FILE.read("labels", tuple[str, ...])
