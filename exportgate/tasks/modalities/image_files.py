"""Draws images from a seed, and opens the user's own.

Baselines keep the answers to drawn images, so the order in which random numbers are taken must not change.
"""

import base64
import io
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from exportgate.core.errors import GateError, summarise
from exportgate.core.files import refuse_pointer

# TIFF's SampleFormat tag, and its value for unsigned integers, which is the default.
_SAMPLE_FORMAT_TAG = 339
_UNSIGNED = (1,)
# The values that stand for white in images of 32-bit floats, and of 32-bit integers.
_FLOAT_WHITES = (1, 255, 65535)
_INTEGER_WHITES = (255, 65535, 2**31 - 1, 2**32 - 1)
# In pixels.
_THUMBNAIL_WIDTH = 420
_THUMBNAIL_HEIGHT = 96


def render_line(text: str, seed: int) -> Image.Image:
    """Return dark print on light paper, with the size, margins, tilt, blur and grain that the seed gives."""
    rng = random.Random(seed)
    font_size = rng.randint(18, 56)
    side_margin = rng.randint(font_size // 6, font_size // 2)
    top_margin = rng.randint(font_size // 6, font_size // 2)
    paper = tuple(rng.randint(215, 255) for _ in range(3))
    ink = (rng.randint(0, 70),) * 3
    tilt = rng.uniform(-0.8, 0.8)
    blur = rng.uniform(0, font_size / 50)
    grain = rng.uniform(0, 14)

    font = ImageFont.load_default(font_size)
    left, top, right, bottom = map(int, font.getbbox(text))
    image = Image.new("RGB", (right - left + 2 * side_margin, bottom - top + 2 * top_margin), paper)
    ImageDraw.Draw(image).text((side_margin - left, top_margin - top), text, ink, font)
    image = image.rotate(tilt, Image.Resampling.BICUBIC, fillcolor=paper)
    image = image.filter(ImageFilter.GaussianBlur(blur))
    return _with_grain(image, grain, seed)


def draw_image(seed: int) -> Image.Image:
    """Return shapes and stripes on soft patches of colour."""
    rng = random.Random(seed)
    width = rng.randint(64, 480)
    height = rng.randint(64, 480)
    patches = Image.frombytes("RGB", (3, 3), rng.randbytes(3 * 3 * 3))
    image = patches.resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for _ in range(rng.randint(1, 9)):
        left, right = sorted(rng.sample(range(width), 2))
        top, bottom = sorted(rng.sample(range(height), 2))
        colour = tuple(rng.randbytes(3))
        shape = rng.choice(["ellipse", "rectangle", "stripes"])
        if shape == "ellipse":
            pen.ellipse((left, top, right, bottom), colour)
        elif shape == "rectangle":
            pen.rectangle((left, top, right, bottom), colour)
        else:
            spacing = rng.randint(6, 24)
            slant = seed % 40
            for x in range(left, right, spacing):
                pen.line((x, top, x + slant, bottom), colour, width=3)
    return _with_grain(image, rng.uniform(0, 10), seed)


def blank_image(grey: int, seed: int) -> Image.Image:
    """Return an image of one grey, as large as that which the seed draws."""
    return Image.new("RGB", draw_image(seed).size, (grey, grey, grey))


def _with_grain(image: Image.Image, deviation: float, seed: int) -> Image.Image:
    noise = np.random.RandomState(seed).normal(0, deviation, (image.height, image.width, 1))
    pixels = np.asarray(image) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def open_image(file: Path) -> Image.Image:
    """Return an image upright and in RGB, as a viewer shows it: what is transparent lies on white."""
    refuse_pointer(file)
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode in ("I", "F"):
                sample_format = getattr(stored, "tag_v2", {}).get(_SAMPLE_FORMAT_TAG, _UNSIGNED)
                image = _from_32_bits(image, unsigned=sample_format == _UNSIGNED)
            elif image.mode.startswith("I"):
                # Pillow would clip 16-bit grey to 255, not scale it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise GateError(
            f"Cannot read the image {file} ({summarise(error, 120)}). Save it again, or remove it."
        ) from None


def _from_32_bits(image: Image.Image, unsigned: bool) -> Image.Image:
    """Return the image in 8 bits. The file does not say what white is, so it is the least usual one that fits."""
    pixels = np.asarray(image)
    if unsigned and image.mode == "I":
        # Pillow reads every 32-bit integer as signed.
        pixels = pixels.view(np.uint32)
    pixels = pixels.astype(np.float64)
    low = pixels.min()
    high = pixels.max()
    whites = _FLOAT_WHITES if image.mode == "F" else _INTEGER_WHITES
    white = next((white for white in whites if high <= white), None)
    # The guess is probably wrong if values are well below black, or if it would leave the image almost black.
    if white is None or low < -white / 32 or (white != whites[0] and high < white / 32):
        raise ValueError(f"its values run from {low:g} to {high:g}, which is no usual range; use 8 or 16 bits")
    return Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))


def thumbnail(image: Image.Image) -> str:
    """Return a small copy of an image, as a data URL."""
    small = ImageOps.contain(image, (min(_THUMBNAIL_WIDTH, image.width), min(_THUMBNAIL_HEIGHT, image.height)))
    buffer = io.BytesIO()
    small.save(buffer, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
