"""Texts, images, recordings and transcripts as people save them."""

import json
import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from PIL import Image

from exportgate.core.errors import GateError
from exportgate.inputs.files import digest_inputs, read_texts
from exportgate.inputs.folders import read_folder
from exportgate.inputs.rows import MOST_INPUTS, TEXT_FIELDS, read_rows
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from exportgate.tasks.modalities.audio import read_sound
from exportgate.tasks.modalities.chats import read_chats
from exportgate.tasks.modalities.image_files import open_image
from exportgate.tasks.modalities.images import Images

PRINT = np.where(np.arange(24).reshape(4, 6) % 5, 255, 0).astype(np.uint8)


def turned(file):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PRINT)).save(file, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        Image.fromarray(PRINT).save,
        Image.fromarray(PRINT).convert("P").save,
        Image.fromarray(PRINT.astype(np.uint16) * 257).save,
        Image.fromarray(np.dstack([0 * PRINT] * 3 + [255 - PRINT])).save,
        turned,
    ],
    ids=["grey", "palette", "16 bits", "ink on transparency", "EXIF rotation"],
)
def test_an_image_reads_as_a_viewer_shows_it(tmp_path, save):
    save(tmp_path / "a.png")
    np.testing.assert_array_equal(open_image(tmp_path / "a.png"), np.dstack([PRINT] * 3))


def test_stereo_at_another_rate_gives_the_same_sound(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.flac", np.stack([tone(44100)] * 2, 1), 44100)
    np.testing.assert_allclose(read_sound(tmp_path / "a.flac", 16000)[99:-99], tone(16000)[99:-99], atol=1e-3)


def test_transcripts_come_from_beside_a_file_or_from_a_table(tmp_path):
    for name in ("a.png", "b é.JPG", "c.png", "._a.png", "notes.docx"):
        (tmp_path / name).touch()
    (tmp_path / "a.txt").write_text("one\r\n", "utf-16")
    (tmp_path / "metadata.csv").write_text("File_Name;Text\nb é.JPG;two, three\n", "utf-8-sig")
    found = {file.name: text for file, text in read_folder(tmp_path, Images.suffixes).transcripts.items()}
    assert found == {"a.png": "one", "b é.JPG": "two, three"}


def test_the_columns_of_a_folders_table_that_are_not_read_are_named(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "metadata.csv").write_text("file_name,Writer,text\na.png,Ann,one\n")
    assert read_folder(tmp_path, Images.suffixes).notes == ("not used from metadata.csv: Writer",)
    found = read_folder(tmp_path, Images.suffixes, annotation=None)
    assert found == ([tmp_path / "a.png"], {}, {}, ("not used from metadata.csv: Writer; text",))


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "a.png").write_text("not an image")
    with pytest.raises(GateError, match=r"Cannot read the image .*a\.png"):
        open_image(tmp_path / "a.png")
    (tmp_path / "metadata.csv").write_text("file,text\nb.png,x\n")
    with pytest.raises(GateError, match="line 2: there is no file"):
        read_folder(tmp_path, Images.suffixes)


def test_too_many_inputs_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text("x\n" * (MOST_INPUTS + 1))
    with pytest.raises(GateError, match="more than 10,000 inputs"):
        read_texts(tmp_path / "a.txt")


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
REFUSED = [
    ("a.txt", b"Hello\r\n" + "Second\r\n".encode("utf-16-le"), "line 2: this has NULs .* as UTF-8"),
    ("a.txt", "Hello".encode("utf-32"), "line 1: this has NULs"),
    ("a.txt", POINTER, "Run `git lfs pull`"),
    ("a.csv", POINTER, "Run `git lfs pull`"),
    ("a.tsv", b'id\ttext\n1\t"Unclosed\n2\tSecond\n3\tA screen of 27"\n4\tFourth\n', 'line 2: a " opens .* line 4'),
    ("a.tsv", b'id\ttext\n1\t"Two\nlines"\n2\t"Cut off', "line 4: unexpected end"),
    ("a.jsonl", b'"fine"\n{"text": "cut \\ud83d"}', r"a\.jsonl, line 2: '\\ud83d' is half of a character"),
    ("a.jsonl", b'["fine", "cut \\ud83d"]', "line 1: .* is half of a character"),
    ("a.txt", b"fine\n" + b"x" * 1_000_001, "line 2: an input has 1,000,001 characters, and the limit is 1,000,000"),
    ("a.jsonl", b"[" * 100_000, "line 1: .*nested more than 100 levels"),
    ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 200 + b"]" * 200 + b"}", "nested more than 100 levels"),
]


@pytest.mark.parametrize(("name", "data", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_text_that_would_be_misread_is_refused_with_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    assert digest_inputs(tmp_path / name)
    with pytest.raises(GateError, match=message):
        read_texts(tmp_path / name, "possible")


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"Run," she said.\n2\t"Open\n', ['"Run," she said.', '"Open']),
        ("a.tsv", 'id\ttext\n1\t"A ""b"""\n2\t"def f():\n\treturn"\n', ['A "b"', "def f():\n\treturn"]),
        ("a.csv", 'id,text\n1,    indented\n2, "one, two"\n3," kept"\n', ["    indented", "one, two", " kept"]),
        ("a.csv", "id, text\n1, laid out\n", ["laid out"]),
        ("a.jsonl", '{"text": "\\ud83d\\ude00"}', ["\U0001f600"]),
    ],
)
def test_quotes_and_spaces_come_through(tmp_path, name, text, texts):
    (tmp_path / name).write_text(text)
    assert read_texts(tmp_path / name).inputs == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("text", "cure"),
    [('id\ttext\r\n1\t"Hello, world"\r\n', "name it .tsv"), ('{"text": "a"}', "it .jsonl"), ("a\tb\nc\n", None)],
)
def test_a_txt_that_looks_like_something_else_gets_a_note(tmp_path, text, cure):
    (tmp_path / "a.txt").write_bytes(text.encode("utf-16"))
    assert [cure in note for note in read_texts(tmp_path / "a.txt").notes] == [True] * bool(cure)


SHADES = np.linspace(0, 255, 24).round().astype(np.uint8).reshape(4, 6)


@pytest.mark.parametrize(
    ("white", "kind"), [(1, "f4"), (255, "f4"), (65535, "f4"), (255, "i4"), (65535, "i4"), (2**31 - 1, "i4")]
)
def test_a_tiff_of_32_bits_keeps_its_shades(tmp_path, white, kind):
    Image.fromarray((SHADES * (white / 255)).astype(kind)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(open_image(tmp_path / "a.tif"), np.dstack([SHADES] * 3))


@pytest.mark.parametrize("pixels", [SHADES / 200, SHADES - 128.0, SHADES * np.nan, SHADES * 1e9])
def test_a_tiff_of_no_usual_range_is_refused(tmp_path, pixels):
    Image.fromarray(pixels.astype("f4")).save(tmp_path / "a.tif")
    with pytest.raises(GateError, match="no usual range; use 8 or 16 bits"):
        open_image(tmp_path / "a.tif")


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_ordinary_files_are_read_and_the_rest_are_counted(tmp_path):
    composed, apart = (unicodedata.normalize(form, "é") for form in ("NFC", "NFD"))
    images = ["A.PNG", "b.avif", "c.png", "C.png", f"{apart}.png", f"{apart}2.png", "far/d.png"]
    texts = {"a.txt": "1", "b.gt.txt": "2", "c.txt": "3", f"{composed}.txt": "4", "far/d.png.txt": "6", "lost.txt": ""}
    table = {"metadata.csv": f"file_name,text\n{composed}2.png,5\ne.heic,7\n", "e.heic": ""}
    fill(home := tmp_path / "in", dict.fromkeys(images, "") | texts | table)
    (home / "far").symlink_to((home / "far").rename(tmp_path / "elsewhere"))
    (home / "broken.png").symlink_to("nowhere")
    (home / "far" / "loop").symlink_to(tmp_path)
    files, transcripts, _, notes = read_folder(home, Images.suffixes)
    found = {file: transcripts.get(file) for file in files}
    assert found == {home / name: text for name, text in zip(images, [*"123", None, *"456"], strict=True)}
    assert notes == ("4 files among your inputs left out: broken.png, e.heic, far/loop, lost.txt",)
    before = digest_inputs(home)
    (tmp_path / "elsewhere" / "d.png").write_text("changed")
    assert digest_inputs(home) != before


def test_avif_and_mp3_open(tmp_path):
    Image.fromarray(SHADES).save(tmp_path / "a.avif", quality=100)
    np.testing.assert_allclose(np.asarray(open_image(tmp_path / "a.avif"), int)[..., 0], SHADES, atol=3)
    soundfile.write(tmp_path / "a.mp3", 0.5 * np.sin(np.arange(16000) / 5), 16000)
    assert read_sound(tmp_path / "a.mp3", 16000).std() == pytest.approx(0.35, abs=0.03)


def test_two_rows_for_one_file_must_agree(tmp_path):
    fill(tmp_path, {"a.png": "", "metadata.csv": "file_name,text\na.png,one\na.png,one\n./a.png,two\n"})
    with pytest.raises(GateError, match=r"line 4: .* another transcript in metadata\.csv, line 2"):
        read_folder(tmp_path, Images.suffixes)


def classes_of_images(tmp_path, names, rows=()):
    task = TASKS["image-classification"]
    config = SimpleNamespace(id2label={0: "Cat", 1: "Dog"}, problem_type=None)
    task.modality.miniature(config)[0].save_pretrained(tmp_path / "model")
    table = {"metadata.jsonl": "\n".join(map(json.dumps, rows))} if rows else {}
    fill(home := tmp_path / "in", dict.fromkeys(names, "") | table)
    for name in names:
        Image.fromarray(PRINT).save(home / name)
    samples = task.modality.read(
        Checkpoint(tmp_path / "model", ""), SimpleNamespace(config=config), task.pipeline, home
    )
    return [gold and gold.names[0] for gold in samples.gold]


def test_a_folder_in_the_hubs_layout_has_its_labels_read(tmp_path):
    rows = [{"file_name": f"{number}.png", "label": label} for number, label in enumerate(["cat", 1, "Dog", None])]
    names = [row["file_name"] for row in rows]
    assert classes_of_images(tmp_path, names, rows) == ["Cat", "Dog", "Dog", None]
    assert read_folder(tmp_path / "in", Images.suffixes).notes == ("not used from metadata.jsonl: label",)
    rows[3]["label"] = "Eel"
    with pytest.raises(GateError, match=r"metadata\.jsonl, line 4: the model does not have .*Eel.* are Cat, Dog"):
        classes_of_images(tmp_path, names, rows)


@pytest.mark.parametrize(("folders", "classes"), [(["cat", "Dog"], ["Dog", "Cat"]), (["cat", "2024"], [])])
def test_folders_are_classes_if_each_is_named_for_one(tmp_path, folders, classes):
    assert classes_of_images(tmp_path, [f"{folder}/a.png" for folder in folders]) == classes


def test_one_folder_that_is_named_for_no_class_is_an_error(tmp_path):
    with pytest.raises(GateError, match="eels is not named for one of the model's labels"):
        classes_of_images(tmp_path, ["cat/a.png", "dog/a.png", "eels/a.png"])


@pytest.mark.parametrize(
    ("image", "message"),
    [("data:image/png;base64,iVBOR", "an image's data"), ("A" * 5000, "too long"), ("A" * 300, "there is no file")],
    ids=range(3),
)
def test_an_image_that_is_no_path_is_refused(tmp_path, image, message):
    fill(tmp_path, {"a.jsonl": json.dumps({"image": image, "text": "Why?"})})
    with pytest.raises(GateError, match=f"line 1: .*{message}"):
        read_chats(tmp_path / "a.jsonl")


def test_a_file_that_a_table_of_texts_names_is_no_input(tmp_path):
    fill(tmp_path, {"a.csv": "path,text\nb.txt,Hello\n", "b.txt": "one"})
    before = digest_inputs(tmp_path / "a.csv", with_images=False)
    fill(tmp_path, {"b.txt": "two"})
    assert digest_inputs(tmp_path / "a.csv", with_images=False) == before != digest_inputs(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "title", ["Support tickets\n", "Support tickets\nMarch 2026\n\n", "Support tickets,\n,\n", '"Support tickets"\r\n']
)
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_title_above_the_header_changes_nothing_but_the_line_numbers(tmp_path, title, delimiter):
    (file := tmp_path / "a.csv").write_text(f"{title}text{delimiter}label\nHello{delimiter}greeting\n", newline="")
    (row,) = read_rows(file)
    assert (row.values, row.line) == ({"text": "Hello", "label": "greeting"}, title.count("\n") + 2)


@pytest.mark.parametrize(
    "text",
    [
        "Tickets, March\ntext,label\nHello,a\n",
        "Tickets\ntext\nHello\n",
        "Tickets\na,b\n",
        'body,channel\n"Hi, Jo",text\n',
    ],
)
def test_a_title_that_could_be_a_header_is_named_as_the_cause(tmp_path, text):
    (file := tmp_path / "a.csv").write_text(text)
    with pytest.raises(GateError, match="remove any title above it"):
        read_rows(file)[0].take(TEXT_FIELDS)


@pytest.mark.parametrize("title", ["Text,", "Query"])
def test_a_title_that_is_a_columns_name_is_not_guessed_at(tmp_path, title):
    (file := tmp_path / "a.csv").write_text(f"{title}\ntext,label\nHello,a\n")
    with pytest.raises(GateError, match="line 1 and line 2 both look like the header"):
        read_rows(file)
