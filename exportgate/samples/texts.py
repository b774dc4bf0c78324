"""The natural text that probes are made of."""

from exportgate.samples.sample_file import SampleFile

_FILE = SampleFile("texts")

# Several paragraphs, from which texts of any length are cut.
PASSAGE = _FILE.read("passage", str)

# Short texts in other languages and scripts, some code, and some symbols.
MULTILINGUAL = _FILE.read("multilingual", tuple[str, ...])

# The first built-in prompt.
GREETING = _FILE.read("greeting", str)

# Prompts that a model continues as they are.
OPENINGS = _FILE.read("openings", tuple[str, ...])

# Asked through the chat template, where there is one. A model should finish its reply to each.
QUESTIONS = _FILE.read("questions", tuple[str, ...])

# A chat with a system message and several turns.
CONVERSATION = _FILE.read("conversation", tuple[dict[str, str], ...])

# Rendered as lines of print.
LINES = _FILE.read("lines", tuple[str, ...])

# In threes on one subject, so that each has near neighbours; pleased, displeased and plain, so that labels vary.
SENTENCES = _FILE.read("sentences", tuple[str, ...])

# A query, a passage that answers it, one that is only on its subject, and one that has nothing to do with it.
SEARCHES = _FILE.read("searches", tuple[tuple[str, ...], ...])

# What each of the built-in recordings says, in the order of their names.
SPOKEN = _FILE.read("spoken", tuple[str, ...])
