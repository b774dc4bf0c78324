"""One row of logits for each input: a label for each column, or a lone score."""

from exportgate.parity.answer import Answer
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import Pipeline, encoder_only
from exportgate.tasks.base import Compared, Head, Score
from exportgate.tasks.heads.generation import most_different


class Classifier(Head):
    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return encoder_only(inputs, "logits", per_position=False)

    def says(self, facts: Facts, answer: Answer) -> str:
        scores = answer.logits[0]
        return facts.labels[scores.argmax()] if len(facts.labels) == len(scores) else f"{scores[-1]:.2f}"

    def score(self, compared: Compared) -> Score:
        said, meant = ([self.says(compared.facts, each) for each in side] for side in (compared.ours, compared.theirs))
        return Score({}, most_different(compared, said, meant))
