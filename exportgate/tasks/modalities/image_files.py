"""Images: those that are drawn from a seed, and the user's own."""

import base64
import io
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from exportgate.core.errors import GateError, summarise
from exportgate.core.files import refuse_pointer

_SAMPLE_FORMAT = 339


def render_line(text: str, seed: int) -> Image.Image:
    """Dark print on light paper, with the size, margins, tilt, blur and grain that the seed gives."""
    chance = random.Random(seed)
    font = ImageFont.load_default(size := chance.randint(18, 56))
    left, top, right, bottom = map(int, font.getbbox(text))
    across, down = (chance.randint(size // 6, size // 2) for _ in range(2))
    paper = tuple(chance.randint(215, 255) for _ in range(3))
    image = Image.new("RGB", (right - left + 2 * across, bottom - top + 2 * down), paper)
    ImageDraw.Draw(image).text((across - left, down - top), text, (chance.randint(0, 70),) * 3, font)
    image = image.rotate(chance.uniform(-0.8, 0.8), Image.Resampling.BICUBIC, fillcolor=paper)
    return _grainy(image.filter(ImageFilter.GaussianBlur(chance.uniform(0, size / 50))), chance.uniform(0, 14), seed)


def draw_image(seed: int) -> Image.Image:
    """Shapes and stripes on soft patches of colour."""
    chance = random.Random(seed)
    width, height = chance.randint(64, 480), chance.randint(64, 480)
    image = Image.frombytes("RGB", (3, 3), chance.randbytes(27)).resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for _ in range(chance.randint(1, 9)):
        (left, right), (top, bottom) = (sorted(chance.sample(range(side), 2)) for side in (width, height))
        colour, shape = tuple(chance.randbytes(3)), chance.choice(["ellipse", "rectangle", "stripes"])
        if shape == "stripes":
            for x in range(left, right, chance.randint(6, 24)):
                pen.line((x, top, x + seed % 40, bottom), colour, 3)
        else:
            getattr(pen, shape)((left, top, right, bottom), colour)
    return _grainy(image, chance.uniform(0, 10), seed)


def _grainy(image: Image.Image, spread: float, seed: int) -> Image.Image:
    pixels = np.asarray(image) + np.random.RandomState(seed).normal(0, spread, (image.height, image.width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def open_image(file: Path) -> Image.Image:
    """Upright and in RGB, as a viewer shows it: what is transparent lies on white."""
    refuse_pointer(file)
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode in ("I", "F"):
                image = _in_8_bits(image, unsigned=getattr(stored, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,)) == (1,))
            elif image.mode.startswith("I"):
                # Pillow would clip 16-bit grey to 255, not scale it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise GateError(
            f"Cannot read the image {file} ({summarise(error, 120)}). Save it again, or remove it."
        ) from None


def _in_8_bits(image: Image.Image, unsigned: bool) -> Image.Image:
    """A file of 32 bits does not say what white is. It is the least of the usual whites that no pixel is above."""
    pixels = np.asarray(image)
    # Pillow reads every 32-bit integer as signed.
    pixels = (pixels.view(np.uint32) if unsigned and image.mode == "I" else pixels).astype(np.float64)
    whites = (1, 255, 65535) if image.mode == "F" else (255, 65535, 2**31 - 1, 2**32 - 1)
    low, high = pixels.min(), pixels.max()
    white = next((white for white in whites if high <= white), None)
    if white is None or low < -white / 32 or (white != whites[0] and high < white / 32):
        raise ValueError(f"its values run from {low:g} to {high:g}, which is no usual range; use 8 or 16 bits")
    return Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))


def thumbnail(image: Image.Image) -> str:
    """As a data URL."""
    small, buffer = ImageOps.contain(image, (min(420, image.width), min(96, image.height))), io.BytesIO()
    small.save(buffer, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
