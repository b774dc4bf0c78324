"""An order of passages against the user's grades of relevance: a reranker's of a query's own, an embedder's of all."""

import math
from abc import abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.metrics.answer import Answer
from exportgate.metrics.measure import Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.gold import Relevance, SearchPassage, SearchQuery
from exportgate.pipelines.items import query_of
from exportgate.pipelines.transforms import transformed
from exportgate.tasks.graders.base import Grader, Grades, Predictions, mean_of

NDCG = Metric("ndcg_at_10", best=1, budget="min_ndcg")
RECALL = Metric("recall_at_10", best=1)
_DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(_DEPTH) + 2)
_PASSAGE_ID_LENGTH = 8
# The prediction for one of an embedder's passages, which only says that it was there to be found.
_PASSAGE = "-"


class _RankingGrader(Grader):
    """Scores each query's order of passages. A passage is known by the index of its input."""

    metrics = (NDCG, RECALL)
    unit_name = "labelled queries"

    @abstractmethod
    def _queries_among(self, indices: Iterable[int]) -> list[int]:
        """Return the unit of each query among some inputs."""

    @abstractmethod
    def _ranking(self, unit: int, predictions: Predictions) -> Sequence[int]:
        """Return a query's passages, the best first."""

    @abstractmethod
    def _relevant(self, unit: int, present: Container[int]) -> Mapping[int, float]:
        """Return the grades of a query's relevant passages that are `present`. With none, it cannot be scored."""

    def labelled(self, indices: Sequence[int]) -> list[int]:
        present = set(indices)
        return [unit for unit in self._queries_among(indices) if self._relevant(unit, present)]

    def grade(self, predictions: Predictions) -> Grades:
        units = self.labelled(list(predictions))
        ndcgs = []
        recalls = []
        right = []
        for unit in units:
            grades = self._relevant(unit, predictions)
            gains = [grades.get(passage, 0) for passage in self._ranking(unit, predictions)[:_DEPTH]]
            best_gains = sorted(grades.values(), reverse=True)[:_DEPTH]
            ndcgs.append(_discounted(gains) / _discounted(best_gains))
            recalls.append(np.count_nonzero(gains) / len(grades))
            right.append(gains[:1] == best_gains[:1])
        return Grades(units, np.array(ndcgs), np.array(right), {NDCG: mean_of(ndcgs), RECALL: mean_of(recalls)})

    def describe(self, unit: int, predictions: Predictions) -> str:
        ranking = self._ranking(unit, predictions)
        grades = self._relevant(unit, predictions)
        if not grades:
            return f"first is {self._name(unit, ranking[0])}" if ranking else "no passage"
        ranks = [rank for rank, passage in enumerate(ranking, 1) if passage in grades]
        return f"a relevant passage at rank {ranks[0]}" if ranks else f"no relevant passage in the first {_DEPTH}"

    def _name(self, unit: int, passage: int) -> str:
        """Return how a message refers to one of a query's passages."""
        return f"a passage from {self.items[passage].origin}"

    def choices(self, predictions: Predictions) -> Mapping[int, Hashable]:
        rankings = {unit: self._ranking(unit, predictions) for unit in self._queries_among(predictions)}
        return {unit: ranking[0] for unit, ranking in rankings.items() if len(ranking) > 1}


def _discounted(gains: Sequence[float]) -> float:
    return float(np.dot(gains, _DISCOUNTS[: len(gains)]))


class RerankGrader(_RankingGrader):
    """A prediction is a pair's score."""

    name = "reranking"
    gates_on_changes = True

    def __init__(self, facts: Facts, score_of: Callable[[Answer], float]) -> None:
        super().__init__(facts)
        self._score_of = score_of
        self._grades = {index: gold.grade for index, gold in self.gold_of(Relevance).items()}
        self._pairs_by_query: dict[str, list[int]] = {}
        for index, item in enumerate(self.items):
            self._pairs_by_query.setdefault(query_of(item), []).append(index)

    def predict(self, answers: Mapping[int, Answer]) -> Predictions:
        return {index: f"{self._score_of(answer):.6g}" for index, answer in answers.items()}

    def _pairs(self, unit: int) -> list[int]:
        """Return all the pairs that have the same query as this one."""
        return self._pairs_by_query[query_of(self.items[unit])]

    def _queries_among(self, indices: Iterable[int]) -> list[int]:
        return list(dict.fromkeys(self._pairs(index)[0] for index in indices))

    def _ranking(self, unit: int, predictions: Predictions) -> Sequence[int]:
        def place(index: int) -> tuple[float, float]:
            score = float(predictions[index])
            # Files list the relevant passage first. Unless ties go against it, a constant score would be perfect.
            return math.inf if math.isnan(score) else -score, self._grades.get(index, 0)

        return sorted((index for index in self._pairs(unit) if index in predictions), key=place)

    def _relevant(self, unit: int, present: Container[int]) -> Mapping[int, float]:
        grades = {index: self._grades.get(index, 0) for index in self._pairs(unit) if index in present}
        if len(set(grades.values())) < 2:
            # Passages of one grade are right in any order.
            return {}
        return {index: grade for index, grade in grades.items() if grade}

    def _name(self, unit: int, passage: int) -> str:
        return f"its passage {self._pairs(unit).index(passage) + 1}"


class SearchGrader(_RankingGrader):
    """A query's prediction is a digest of each of the passages nearest to it by cosine, among all that are given."""

    name = "search"

    def __init__(self, facts: Facts, embed: Callable[[Answer], Array]) -> None:
        super().__init__(facts)
        self._embed = embed
        self._queries = self.gold_of(SearchQuery)
        self._passage_ids = {
            index: value_digest(self.items[index].label)[:_PASSAGE_ID_LENGTH] for index in self.gold_of(SearchPassage)
        }
        self._passage_by_id = {id: index for index, id in self._passage_ids.items()}

    def predict(self, answers: Mapping[int, Answer]) -> Predictions:
        passages = [index for index in answers if index in self._passage_ids]
        if not passages:
            return {}
        vectors = np.array([self._unit_vector(answers[index]) for index in passages])
        predictions = dict.fromkeys(passages, _PASSAGE)
        for index in answers.keys() & self._queries.keys():
            cosines = vectors @ self._unit_vector(answers[index])
            nearest = np.argsort(-cosines, kind="stable")[:_DEPTH]
            predictions[index] = " ".join(self._passage_ids[passages[place]] for place in nearest)
        return dict(sorted(predictions.items()))

    def _unit_vector(self, answer: Answer) -> Array:
        return transformed("l2", self._embed(answer)).astype(np.float32)

    def _queries_among(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if index in self._queries]

    def _ranking(self, unit: int, predictions: Predictions) -> Sequence[int]:
        # A baseline may have ranked passages that the inputs no longer have.
        known = [self._passage_by_id[id] for id in predictions[unit].split() if id in self._passage_by_id]
        return [passage for passage in known if passage in predictions]

    def _relevant(self, unit: int, present: Container[int]) -> Mapping[int, float]:
        if len(self._passage_ids) < 2:
            return {}
        return {passage: grade for passage, grade in self._queries[unit].relevant if passage in present}

    def is_comparable(self, index: int, prediction: str) -> bool:
        return (prediction == _PASSAGE) == (index in self._passage_ids)
