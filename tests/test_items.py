"""Each modality's type of input, and how it is stored."""

import msgspec
import pytest

from exportgate.pipelines import items
from exportgate.pipelines.facts import Facts, Parameters, Samples
from exportgate.pipelines.facts_json import from_json
from exportgate.pipelines.items import Item

EXAMPLES = (
    items.PromptItem("a prompt", opening=(1, 2), own=True, origin="prompts.txt, line 1"),
    items.TextItem("a text", (1, 2, 3), spans=((1, 2),)),
    items.TextPairItem("a / b", (1, 2, 3), second=2, query="a"),
    items.QuestionItem("a / b", (1, 2, 3), passage="b"),
    items.AudioItem("hello", file="01.flac", digest="00", transcript="hello", size=(900,), least=800),
    items.ImageItem("picture 1", seed=1),
    items.ZeroShotImageItem("picture 1", texts=((1, 2), (3,))),
    items.RowItem("row 1", row=0, size=(6,), axes=("axis 1 of events",)),
)


def stored(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def test_every_type_of_item_has_an_example():
    types = {value for value in vars(items).values() if isinstance(value, type) and issubclass(value, Item)}
    assert types - {Item, items.MediaItem} == set(map(type, EXAMPLES))


def test_stored_items_come_back_as_their_own_types():
    facts = Facts(Samples(EXAMPLES, EXAMPLES[:1], (), EXAMPLES[2:], ranked=EXAMPLES[2:3]), Parameters(1, 0, 1, ()))
    read = from_json(stored(facts), Facts)
    assert read == facts
    assert read.samples.own[0].origin == "prompts.txt, line 1"
    assert from_json(stored(EXAMPLES), tuple[Item, ...]) == EXAMPLES


def test_an_item_cannot_be_read_without_the_fields_of_its_modality():
    with pytest.raises(msgspec.ValidationError, match="the type of its modality"):
        msgspec.convert(stored(EXAMPLES[1]), Item)
