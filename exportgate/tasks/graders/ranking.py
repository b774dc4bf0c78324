"""An order of passages against the user's grades of relevance: a reranker's of a query's own, an embedder's of all."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence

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
    unit_name = "queries"

    @abstractmethod
    def _rankings(self, predictions: Predictions) -> Mapping[int, Sequence[int]]:
        """Return each query's passages, the best first."""

    @abstractmethod
    def _relevant(self, indices: Sequence[int]) -> Mapping[int, Mapping[int, float]]:
        """Return the grades of each query's relevant passages among some inputs, for the queries that can be scored."""

    def labelled(self, indices: Sequence[int]) -> list[int]:
        return list(self._relevant(indices))

    def grade(self, predictions: Predictions) -> Grades:
        rankings = self._rankings(predictions)
        relevant = self._relevant(list(predictions))
        ndcgs = []
        recalls = []
        right = []
        for unit, grades in relevant.items():
            gains = [grades.get(passage, 0) for passage in rankings[unit][:_DEPTH]]
            best_gains = sorted(grades.values(), reverse=True)[:_DEPTH]
            ndcgs.append(_discounted(gains) / _discounted(best_gains))
            recalls.append(np.count_nonzero(gains) / len(grades))
            right.append(gains[:1] == best_gains[:1])
        return Grades(
            list(relevant), np.array(ndcgs), np.array(right), {NDCG: mean_of(ndcgs), RECALL: mean_of(recalls)}
        )

    def describe(self, unit: int, predictions: Predictions) -> str:
        ranking = self._rankings(predictions)[unit]
        grades = self._relevant(list(predictions)).get(unit)
        if not grades:
            return f"first is {self._name(unit, ranking[0])}" if ranking else "no passage"
        ranks = [rank for rank, passage in enumerate(ranking, 1) if passage in grades]
        return f"a relevant passage at rank {ranks[0]}" if ranks else f"no relevant passage in the first {_DEPTH}"

    def _name(self, unit: int, passage: int) -> str:
        """Return how a message refers to one of a query's passages."""
        return f"a passage from {self.items[passage].origin}"

    def choices(self, predictions: Predictions) -> Mapping[int, Hashable]:
        return {unit: ranking[0] for unit, ranking in self._rankings(predictions).items() if len(ranking) > 1}


def _discounted(gains: Sequence[float]) -> float:
    return float(np.dot(gains, _DISCOUNTS[: len(gains)]))


class RerankGrader(_RankingGrader):
    """A prediction is a pair's score."""

    name = "reranking"
    changes_decide = True

    def __init__(self, facts: Facts, score_of: Callable[[Answer], float]) -> None:
        super().__init__(facts)
        self._score_of = score_of
        self._gold = self.gold_of(Relevance)

    def predict(self, answers: Mapping[int, Answer]) -> Predictions:
        return {index: f"{self._score_of(answer):.6g}" for index, answer in answers.items()}

    def _by_query(self, indices: Sequence[int]) -> dict[int, list[int]]:
        """Return each query's pairs among some inputs, under the index of the first."""
        pairs: dict[str, list[int]] = {}
        for index in indices:
            pairs.setdefault(query_of(self.items[index]), []).append(index)
        return {of_query[0]: of_query for of_query in pairs.values()}

    def _rankings(self, predictions: Predictions) -> Mapping[int, Sequence[int]]:
        def place(index: int) -> tuple[float, float]:
            score = float(np.nan_to_num(float(predictions[index]), nan=-np.inf))
            # Files list the relevant passage first. Unless ties go against it, a constant score would be perfect.
            return -score, self._gold[index].grade if index in self._gold else 0

        return {unit: sorted(pairs, key=place) for unit, pairs in self._by_query(list(predictions)).items()}

    def _relevant(self, indices: Sequence[int]) -> Mapping[int, Mapping[int, float]]:
        relevant = {}
        for unit, pairs in self._by_query(indices).items():
            grades = {index: self._gold[index].grade if index in self._gold else 0 for index in pairs}
            # Passages of one grade are right in any order.
            if len(set(grades.values())) > 1:
                relevant[unit] = {index: grade for index, grade in grades.items() if grade}
        return relevant

    def _name(self, unit: int, passage: int) -> str:
        pairs = self._by_query(range(len(self.items)))
        place = next(of_query.index(passage) for of_query in pairs.values() if passage in of_query)
        return f"its passage {place + 1}"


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

    def _rankings(self, predictions: Predictions) -> Mapping[int, Sequence[int]]:
        # A baseline may have ranked passages that the inputs no longer have.
        by_id = {id: index for index, id in self._passage_ids.items() if index in predictions}
        return {
            index: [by_id[id] for id in prediction.split() if id in by_id]
            for index, prediction in predictions.items()
            if index in self._queries
        }

    def _relevant(self, indices: Sequence[int]) -> Mapping[int, Mapping[int, float]]:
        passages = self._passage_ids.keys() & indices
        relevant = {}
        for index in indices:
            if index in self._queries and len(passages) > 1:
                grades = {passage: grade for passage, grade in self._queries[index].relevant if passage in passages}
                if grades:
                    relevant[index] = grades
        return relevant

    def still_holds(self, index: int, prediction: str) -> bool:
        return (prediction == _PASSAGE) == (index in self._passage_ids)
