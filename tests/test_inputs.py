"""Images, recordings and transcripts as people save them."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from exportgate.core.errors import GateError
from exportgate.tasks import user_files as inputs
from exportgate.tasks.modalities.audio import read_sound
from exportgate.tasks.modalities.image_files import open_image
from exportgate.tasks.modalities.images import Pictures
from exportgate.tasks.user_files import read_folder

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
    found = {file.name: text for file, text in read_folder(tmp_path, Pictures.suffixes)[0].items()}
    assert found == {"a.png": "one", "b é.JPG": "two, three", "c.png": None}


def test_the_columns_of_a_folders_table_that_are_not_read_are_named(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "metadata.csv").write_text("file_name,Writer,text\na.png,Ann,one\n")
    assert read_folder(tmp_path, Pictures.suffixes)[1] == ("not used from metadata.csv: Writer",)
    found = read_folder(tmp_path, Pictures.suffixes, transcribed=False)
    assert found == ({tmp_path / "a.png": None}, ("not used from metadata.csv: Writer; text",))


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "a.png").write_text("not an image")
    with pytest.raises(GateError, match=r"Cannot read the image .*a\.png"):
        open_image(tmp_path / "a.png")
    (tmp_path / "metadata.csv").write_text("file,text\nb.png,x\n")
    with pytest.raises(GateError, match="line 2: there is no file"):
        read_folder(tmp_path, Pictures.suffixes)


def test_too_many_inputs_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text("x\n" * (inputs.MOST_INPUTS + 1))
    with pytest.raises(GateError, match="more than 10,000 inputs"):
        inputs.read_texts(tmp_path / "a.txt")
