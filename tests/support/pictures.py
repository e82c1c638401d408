"""Small pictures, drawn on the spot."""

import io
from base64 import b64decode

from PIL import Image, ImageDraw

CORNERS = {"square": (16, 16, 80, 80), "triangle": (48, 12, 86, 82, 10, 82)}


def saved(picture, format="PNG", **options):
    stream = io.BytesIO()
    picture.save(stream, format, **options)
    return stream.getvalue()


def opened(content):
    return Image.open(io.BytesIO(content))


def plain(colour, format="PNG", size=(32, 32)):
    return saved(Image.new("RGB", size, colour), format)


def drawn(colour, shape):
    picture = Image.new("RGB", (96, 96), "white")
    pen = ImageDraw.Draw(picture)
    if shape == "circle":
        pen.ellipse(CORNERS["square"], colour)
    elif shape == "square":
        pen.rectangle(CORNERS["square"], colour)
    else:
        pen.polygon(CORNERS["triangle"], colour)
    return picture


def sent_part(part):
    """The text or the picture of one part of a message in OpenAI's protocol."""
    if part["type"] == "text":
        return part["text"]
    return opened(b64decode(part["image_url"]["url"].partition(";base64,")[2]))


def colour_of(picture):
    """The strongest of the three channels, at its middle."""
    levels = picture.convert("RGB").getpixel((picture.width // 2, picture.height // 2))
    return ("red", "green", "blue")[levels.index(max(levels))]


def as_seen(content):
    """A message's text, with each picture's colour in its place."""
    if isinstance(content, str):
        return content
    parts = map(sent_part, content)
    return "".join(part if isinstance(part, str) else f"[{colour_of(part)}]" for part in parts)
