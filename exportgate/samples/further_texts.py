"""The names and questions that extra inputs are made of. Nothing may calibrate on them.

Extra inputs are scored where a budget lies inside a score's confidence interval, which leaves the check undecided.
"""

from exportgate.samples.sample_file import SampleFile

_FILE = SampleFile("further_texts")

# The names of people, of places and of organisations.
PEOPLE = _FILE.read("people", tuple[str, ...])
PLACES = _FILE.read("places", tuple[str, ...])
ORGANISATIONS = _FILE.read("organisations", tuple[str, ...])

# Sentences in which {0} stands for a person, {1} for a place, and {2} for an organisation.
NAME_TEMPLATES = _FILE.read("name_templates", tuple[str, ...])

# A question about each paragraph of judging_texts.EVERYDAY and then of TECHNICAL, in their order.
QUESTIONS = _FILE.read("questions", tuple[str, ...])
