"""Labels are read as datasets have them, and scored as the field's libraries score them."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from seqeval.metrics import f1_score as entity_f1
from sklearn import metrics

from exportgate.core.errors import GateError
from exportgate.core.private import in_full, in_public
from exportgate.inputs.cells import parsed_cell
from exportgate.inputs.class_labels import ModelLabels, classes_of
from exportgate.inputs.entity_labels import read_entities
from exportgate.inputs.files import read_texts
from exportgate.inputs.searches import read_search
from exportgate.inputs.text_labels import relevance_grades, right_answers
from exportgate.metrics.found import Found, dumped
from exportgate.metrics.intervals import wilson
from exportgate.pipelines.facts import Facts, Parameters, Samples
from exportgate.pipelines.gold import (
    Classes,
    Entity,
    Relevance,
    RightTexts,
    SearchPassage,
    SearchQuery,
    TaggedWords,
    Word,
)
from exportgate.pipelines.items import PromptItem, QuestionItem, TextItem, TextPairItem
from exportgate.scoring.labelled import label_score
from exportgate.tasks.graders.classes import ClassGrader
from exportgate.tasks.graders.entities import EntityGrader
from exportgate.tasks.graders.ranking import RerankGrader, SearchGrader
from exportgate.tasks.graders.spans import SpanGrader
from exportgate.tasks.graders.texts import PerplexityGrader, ReplyGrader, TranscriptGrader
from exportgate.tasks.heads.error_rates import WER
from tests.answers import answer

NAMES = ("billing", "Shipping", "other")
TAGS = ModelLabels(dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])))


def read(tmp_path, rows, pairs="possible", name="a.jsonl"):
    (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)), "utf-8")
    return read_texts(tmp_path / name, pairs)


def facts_with(gold, items=None, **fields):
    items = items or [TextItem(f"text {n}", (1,), origin=f"a.csv, line {n + 2}") for n in range(len(gold))]
    return Facts(Samples((), tuple(items), (), (), gold=tuple(gold)), Parameters(1, 0, 1, ()), **fields)


def scored(grader, answers):
    score = label_score(grader, grader.grade(grader.predict(dict(enumerate(answers)))))
    for metric, (low, high) in score.intervals.items():
        assert low <= score.values[metric] + 1e-9 <= high + 2e-9
    return {metric.name: value for metric, value in score.values.items()} | {"recall": score.recalls}


# Reading.


@pytest.mark.parametrize(
    ("cell", "found"),
    [("billing", "billing"), ("shipping ", "Shipping"), ("2", "other"), ("1.0", "Shipping"), ("", None)],
)
def test_a_class_is_a_name_or_a_number(tmp_path, cell, found):
    given = read(tmp_path, f"Sentence,Label\nHello,{cell}\nBye,0\n", name="a.csv")
    first, _ = classes_of(given.rows, ModelLabels(dict(enumerate(NAMES))), is_multi_label=False)
    assert (first and first.names[0], given.notes) == (found, ())


@pytest.mark.parametrize(("names", "label"), [(NAMES, "refunds"), (NAMES, 3), (NAMES, -1), ("12345", 0), (NAMES, True)])
def test_a_label_that_the_model_lacks_names_its_row_and_is_not_published(tmp_path, names, label):
    given = read(tmp_path, [{"text": "a", "label": names[0]}, {"text": "b", "label": label}])
    with pytest.raises(GateError) as raised:
        classes_of(given.rows, ModelLabels(dict(enumerate(names))), is_multi_label=False)
    assert f"a.jsonl, line 2: the model does not have the label {label!r}" in in_full(str(raised.value))
    assert "does not have that label" in in_public(str(raised.value))


@pytest.mark.parametrize(
    ("cell", "found"),
    [
        ("['other' 'billing']", "other billing"),
        ('"[0, 2]"', "billing other"),
        ("\"['other', 'billing']\"", "other billing"),
        ("billing; other", "billing other"),
        ("[]", ""),
    ],
)
def test_several_classes(tmp_path, cell, found):
    given = read(tmp_path, f"text,labels\nHello,{cell}\nBye,other\n", name="a.csv")
    first, _ = classes_of(given.rows, ModelLabels(dict(enumerate(NAMES))), is_multi_label=True)
    assert " ".join(first.names) == found


@pytest.mark.parametrize(
    ("cells", "found"),
    [
        (['"[0, 1]"', "[1. 1.]", ""], [("b",), ("a", "b"), None]),
        (['"[0, 1]"', "[1]", "[]"], [("a", "b"), ("b",), ()]),
    ],
)
def test_a_list_holds_flags_only_if_every_rows_does(tmp_path, cells, found):
    given = read(tmp_path, "text,labels\n" + "\n".join(f"Hello,{cell}" for cell in cells), name="a.csv")
    assert [each and each.names for each in classes_of(given.rows, ModelLabels({0: "a", 1: "b"}), True)] == found


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("['it is' \"Ada's\"\n '1 2']", ["it is", "Ada's", "1 2"]),
        ("[ 1  0 -2]", [1, 0, -2]),
        ("{'text': array(['array(', 'b'], dtype=object), 'at': array([3])}", {"text": ["array(", "b"], "at": [3]}),
        ("[urgent] call me", "[urgent] call me"),
    ],
)
def test_a_cell_as_pandas_writes_it(cell, value):
    assert parsed_cell(cell) == value


def test_a_table_may_list_a_querys_passages(tmp_path):
    given = read(tmp_path, 'query,passages,labels\nq,"[""a"", ""b""]",[0 1]\n', "expected", "a.csv")
    assert (given.inputs, relevance_grades(given.rows[0], "ab")) == ([("q", "a"), ("q", "b")], [0, 1])


@pytest.mark.parametrize(("labels", "found"), [([1, 0], [("spam",), ()]), ([3.5, 1], [None, None])])
def test_a_lone_logit_has_labels_only_if_they_are_yes_or_no(tmp_path, labels, found):
    given = read(tmp_path, [{"text": "a", "label": label} for label in labels])
    assert [each and each.names for each in classes_of(given.rows, ModelLabels({0: "spam"}), False)] == found


@pytest.mark.parametrize(
    "row",
    [
        {"tokens": ["Ada", "King", "saw", "Rome"], "ner_tags": [1, 2, 0, 3]},
        {"words": "Ada King saw Rome", "tags": "B-PER I-PER O B-LOC"},
        {"text": "Ada King saw Rome", "entities": [[0, 8, "PER"], {"start": 13, "end": 16, "label": "loc"}]},
    ],
)
def test_entities_are_tags_or_spans(tmp_path, row):
    given = read(tmp_path, [row], "never")
    _, entities = read_entities(given.rows[0], given.inputs[0][0], TAGS)
    assert (entities, given.notes) == ((Entity("PER", 0, 8), Entity("LOC", 13, 17)), ())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "2 words and 1 tags"),
        ({"tokens": ["a"], "tags": ["B-ORG"]}, "does not have .*B-ORG"),
        ({"text": "a", "spans": [[0, 1, "ORG"]]}, "does not have .*ORG"),
        ({"text": "a", "spans": [[5, 9, "PER"]]}, "holds no word"),
        ({"text": "a", "spans": ["a"]}, "write each entity as"),
    ],
)
def test_entities_that_cannot_be_read_name_their_row(tmp_path, row, message):
    given = read(tmp_path, [row], "never")
    with pytest.raises(GateError, match=f"line 1: .*{message}"):
        read_entities(given.rows[0], given.inputs[0][0], TAGS)


@pytest.mark.parametrize(
    "answers",
    [{"text": ["Rome", "in Rome"], "answer_start": [3, 0]}, ["Rome", "in Rome"], [{"text": "Rome"}, "in Rome"]],
)
def test_answers_in_squads_forms(tmp_path, answers):
    given = read(tmp_path, [{"question": "Where?", "context": "in Rome", "answers": answers}], "expected")
    assert (right_answers(given.rows[0]), given.notes) == (("Rome", "in Rome"), ())


@pytest.mark.parametrize(
    "row",
    [
        {"query": "q", "positive": "b", "negative": ["a", "c"]},
        {"anchor": "q", "pos": ["b"], "neg": ["a", "c"]},
        {"query": "q", "passages": ["a", "b", "c"], "labels": [0, 1, 0]},
        {"query": "q", "passages": ["a", "b", "c"], "relevant": [1]},
        {"query": "q", "passages": ["a", "b", "c"], "relevant": "b"},
    ],
)
def test_relevant_passages(tmp_path, row):
    given = read(tmp_path, [row], "expected")
    passages = [passage for _, passage in given.inputs]
    assert dict(zip(passages, relevance_grades(given.rows[0], passages), strict=True)) == {"a": 0, "b": 1, "c": 0}
    assert given.notes == ()


@pytest.mark.parametrize(
    ("rows", "relevant"),
    [
        ([{"query": "q", "passage": "a"}, {"query": "r", "passage": "b"}], {"q": ["a"], "r": ["b"]}),
        ([{"query": "q", "passages": ["a", "b"]}], {"q": []}),
        ([{"query": "q", "passage": "a", "label": 0}, {"query": "q", "passage": "b", "label": 2}], {"q": ["b"]}),
        ([{"sentence1": "q", "sentence2": "a", "score": 1}], {}),
    ],
)
def test_an_embedders_queries(tmp_path, rows, relevant):
    texts = read_search(read(tmp_path, rows)).texts
    queries = [each for each in texts if isinstance(each.role, SearchQuery)]
    assert {each.text: [texts[index].text for index, _ in each.role.relevant] for each in queries} == relevant


# Scoring.


def test_a_classifier_is_scored_as_scikit_learn_scores_it():
    chance = np.random.default_rng(0)
    # No input has the last class, which the model names all the same.
    right = chance.integers(0, 3, 200)
    logits = np.eye(4)[right] + chance.normal(size=(200, 4))
    names = (*NAMES, "unused")
    grader = ClassGrader(facts_with([Classes((names[each],)) for each in right], labels=names))
    found = scored(grader, [answer([row]) for row in logits])
    said = logits.argmax(1)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(right, said))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(right, said, average="macro"))
    recalls = metrics.recall_score(right, said, average=None, labels=range(3))
    assert [each.value for each in found["recall"]] == pytest.approx(recalls)


def test_a_multi_label_classifier_is_scored_as_scikit_learn_scores_it():
    chance = np.random.default_rng(0)
    right = chance.random((200, 3)) < 0.3
    logits = 2 * right - 1 + chance.normal(size=right.shape)
    gold = [Classes(tuple(np.array(NAMES)[row])) for row in right]
    found = scored(
        ClassGrader(facts_with(gold, labels=NAMES, probabilities="sigmoid")), [answer([row]) for row in logits]
    )
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(right, logits > 0))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(right, logits > 0, average="macro"))


def test_a_classifier_whose_output_is_not_finite_is_never_right():
    grader = ClassGrader(facts_with([Classes(NAMES[:1])], labels=NAMES))
    assert scored(grader, [answer([[math.nan] * 3])])["accuracy"] == 0


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_a_tagger_is_scored_as_seqeval_scores_it_by_each_words_first_token(tmp_path, prefixes):
    chance = np.random.default_rng(0)
    names = ["O", *(f"{prefix}-{kind}" for kind in ("PER", "LOC") for prefix in prefixes)]
    right = chance.integers(0, len(names), (60, 6))
    said = np.where(chance.random(right.shape) < 0.8, right, chance.integers(0, len(names), right.shape))
    given = read(tmp_path, [{"tokens": [f"w{n}"] * 6, "tags": row.tolist()} for n, row in enumerate(right)], "never")
    gold = []
    for (text,), row in zip(given.inputs, given.rows, strict=True):
        extents, entities = read_entities(row, text, ModelLabels(dict(enumerate(names))))
        gold.append(TaggedWords(tuple(Word(*extent, 2 * n) for n, extent in enumerate(extents)), entities))
    # Each word has a second token, whose tag is noise.
    tokens = np.stack([said, chance.integers(0, len(names), said.shape)], axis=2).reshape(60, 12)
    items = [TextItem(text, (1,) * 12) for (text,) in given.inputs]
    grader = EntityGrader(facts_with(gold, items, labels=tuple(names)))
    found = scored(grader, [answer(np.eye(len(names))[row]) for row in tokens])
    assert found["f1"] == pytest.approx(entity_f1(*(np.array(names)[side].tolist() for side in (right, said))))


@pytest.mark.parametrize(
    ("said", "right", "exact_match", "f1"),
    [
        ("The Old Mill", ["old mill."], 1, 1),
        ("Old Mill by", ["the mill", "a river"], 0, 2 * (1 / 3 * 1) / (1 / 3 + 1)),
        ("river", ["mill"], 0, 0),
    ],
)
def test_an_answer_is_scored_as_squad_defines_it(said, right, exact_match, f1):
    passage = "The Old Mill by the river"
    start = passage.index(said)
    grader = SpanGrader(facts_with([RightTexts(tuple(right))], [QuestionItem("q", (1,), passage=passage)]))
    for box in ((start, 0, start + len(said), 1), (0, 0, 1, 1)):
        found = scored(grader, [SimpleNamespace(text=dumped([Found("", box, 0.9, said)]))])
        assert (found["exact_match"], found["f1"]) == (exact_match, pytest.approx(f1))


def reranker(grades):
    items = [
        TextPairItem(f"{row} / {n}", (1,), query=str(row)) for row in range(len(grades)) for n in range(len(grades[0]))
    ]
    return RerankGrader(facts_with([Relevance(float(grade)) for grade in np.ravel(grades)], items), float)


def test_a_reranker_is_scored_as_scikit_learn_scores_it():
    chance = np.random.default_rng(0)
    grades = chance.integers(0, 3, (30, 25))
    scores = grades + chance.normal(size=grades.shape)
    assert scored(reranker(grades), scores.ravel())["ndcg_at_10"] == pytest.approx(
        metrics.ndcg_score(grades, scores, k=10)
    )


@pytest.mark.parametrize("score", [0, math.nan])
def test_a_reranker_that_ties_every_passage_gains_nothing_from_their_order(score):
    assert scored(reranker([[1, 0, 0]]), [score] * 3)["ndcg_at_10"] == 0.5


def test_an_embedder_searches_all_the_passages_as_scikit_learn_scores_it():
    chance = np.random.default_rng(0)
    passages = chance.normal(size=(40, 8))
    queries = passages[:20] + 2 * chance.normal(size=(20, 8))
    gold = [*(SearchQuery(((20 + n, 1.0),)) for n in range(20)), *[SearchPassage()] * 40]
    found = scored(SearchGrader(facts_with(gold), np.asarray), [*queries, *passages])
    cosines = metrics.pairwise.cosine_similarity(queries, passages)
    assert found["ndcg_at_10"] == pytest.approx(metrics.ndcg_score(np.eye(20, 40), cosines, k=10))
    in_top_10 = metrics.top_k_accuracy_score(range(20), cosines, k=10, labels=range(40))
    assert found["recall_at_10"] == pytest.approx(in_top_10)
    assert 0 < in_top_10 < 1


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        (" paris. It is", "Paris", True),
        ("\nParis\nQ:", "Paris.", True),
        (" Washington, D.C. is", "Washington, D.C.", True),
        (" 3.5", "3", False),
        (" -4", "4", False),
        (" 42", "42.0", True),
        (" New York Times", "New York", False),
        ("", "Paris", False),
    ],
)
def test_a_reply_must_end_where_the_expected_answer_does(reply, expected, is_right):
    grader = ReplyGrader(facts_with([RightTexts((expected,))]))
    assert scored(grader, [SimpleNamespace(text=reply)])["exact_match"] == is_right


def test_an_error_rate_is_of_all_the_words_and_a_baselines_holds_only_for_the_same_transcript():
    grader = TranscriptGrader(facts_with([RightTexts(("one two three",)), RightTexts(("Four.",)), None]), WER)
    said = [SimpleNamespace(text=text) for text in ("one three", "four", "five")]
    assert scored(grader, said)["own_transcript_wer"] == 1 / 4
    predictions = grader.predict(dict(enumerate(said)))
    assert [grader.is_comparable(0, predictions[index]) for index in (0, 1)] == [True, False]


def test_perplexity_is_by_the_token_and_is_not_compared_across_tokenizers():
    items = [PromptItem(str(length), opening=(1,) * length) for length in (3, 5, 1)]
    grader = PerplexityGrader(facts_with((), items))
    losses = [np.full(2, 1.0), np.full(4, 4.0), np.zeros(0)]
    assert scored(grader, losses)["perplexity"] == pytest.approx(math.exp(3))
    prediction = grader.predict({0: losses[0]})[0]
    retokenized = PerplexityGrader(facts_with((), [replace(items[0], opening=(1,) * 4)]))
    assert (grader.is_comparable(0, prediction), retokenized.is_comparable(0, prediction)) == (True, False)


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (20, 20), (152, 160)])
def test_wilsons_interval_is_scipys(hits, count):
    assert wilson(hits, count) == pytest.approx(tuple(stats.binomtest(hits, count).proportion_ci(method="wilson")))
