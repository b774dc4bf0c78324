"""What a server is asked."""

from exportgate.samples.sample_file import SampleFile

_FILE = SampleFile("server_texts")

# Opens every other chat, since some servers render only a chat that has one as the source does.
SYSTEM = _FILE.read("system", str)
# A model should finish its reply to each of these within a few tokens.
BRIEF_QUESTIONS = _FILE.read("brief_questions", tuple[str, ...])
QUESTIONS = _FILE.read("questions", tuple[str, ...])
# Two openings of a long prompt, which differ in what its first question asks about.
FACTS = _FILE.read("facts", tuple[str, str])
# Each ends a long prompt, and can be answered only from far back in it.
QUESTIONS_AT_LENGTH = _FILE.read("questions_at_length", tuple[str, ...])
# Ends a timed prompt, so that the reply does not end early.
CONTINUATION = _FILE.read("continuation", str)
# Tokenizers differ most on capitals, accents, runs of whitespace, digits and apostrophes.
TOKENIZED = _FILE.read("tokenized", tuple[str, ...])
