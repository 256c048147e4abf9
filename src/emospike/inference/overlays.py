"""Draw boxes and labels on an image, so that no label covers another."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, cast

from PIL import Image, ImageColor, ImageDraw, ImageFont

from emospike.inference.predictions import Label, Prediction

ClassColours = Mapping[Label, str]
MIN_FONT_SIZE = 12
# The pixels between a label's text and the edge of its background.
PADDING = 2
MIN_ABBREVIATION_LENGTH = 3
# Text is black on a background with a higher grey level than this, and otherwise white.
MAX_DARK_LEVEL = 128


class Rectangle(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def intersects(self, other: "Rectangle") -> bool:
        overlaps_horizontally = self.left < other.right and other.left < self.right
        return overlaps_horizontally and self.top < other.bottom and other.top < self.bottom


class TextBox(NamedTuple):
    text: str
    font: ImageFont.ImageFont | ImageFont.FreeTypeFont
    bounds: Rectangle


def draw_predictions(
    image: Image.Image, rows: Sequence[Prediction], colours: ClassColours, scale: int = 1, caption: str | None = None
) -> Image.Image:
    """Draw the boxes and labels of `rows`, and `caption`, on `image` enlarged by `scale`. Return that image."""
    if scale > 1:
        image = image.resize((image.width * scale, image.height * scale))
    rows = [row for row in rows if row["label"] is not None]
    _draw_faces(image, [row for row in rows if "box" in row], colours, scale)
    for row in rows:
        if "box" not in row:
            _draw_caption(image, f"speech: {_format_prediction(row)}", colours.get(row["label"], "black"))
    if caption:
        _draw_caption(image, caption, "black")
    return image


def _draw_faces(image: Image.Image, rows: list[Prediction], colours: ClassColours, scale: int) -> None:
    """Draw all the boxes, and then for each the most detailed label that covers no other box or label."""
    boxes = []
    for row in rows:
        left, top, width, height = (scale * value for value in row["box"])
        boxes.append(Rectangle(left, top, left + width, top + height))
        colour = colours.get(row["label"], "black")
        ImageDraw.Draw(image).rectangle(boxes[-1], outline=colour, width=max(2, round(width / 80)))

    label_bounds: list[Rectangle] = []
    for row, box in zip(rows, boxes, strict=True):
        candidates = [
            candidate
            for candidate in _iterate_label_candidates(image, row, box)
            if not any(map(candidate.bounds.intersects, label_bounds))
        ]
        if not candidates:
            continue  # The box's colour still gives the class.
        # The strip above each other box is reserved for its own label.
        other_boxes = [other._replace(top=other.top - MIN_FONT_SIZE) for other in boxes if other is not box]
        unobstructed = (candidate for candidate in candidates if not any(map(candidate.bounds.intersects, other_boxes)))
        text_box = next(unobstructed, candidates[-1])
        label_bounds.append(text_box.bounds)
        _draw_text_box(image, text_box, colours.get(row["label"], "black"))


def _iterate_label_candidates(image: Image.Image, row: Prediction, box: Rectangle) -> Iterator[TextBox]:
    """Yield ever shorter labels for `row`, each above `box` and then just inside it."""
    prefix = f"{row['face']}: " if "face" in row else ""
    for text in (prefix + _format_prediction(row), f"{prefix}{row['label']}", _abbreviate_label(row)):
        above = _lay_out_text(image, text, box.left, box.top, (box.right - box.left) / 9)
        yield above
        height = above.bounds.bottom - above.bounds.top
        yield _lay_out_text(image, text, box.left, box.top + height, (box.right - box.left) / 9)


def _format_prediction(row: Prediction) -> str:
    return f"{row['label']} {row['scores'].get(row['label'], 0):.0%}"


def _abbreviate_label(row: Prediction) -> str:
    """Return the shortest prefix of the label of `row` that begins no other class."""
    text = str(row["label"])
    other_classes = [str(label) for label in row["scores"] if label != row["label"]]
    for length in range(MIN_ABBREVIATION_LENGTH, len(text)):
        if not any(name.startswith(text[:length]) for name in other_classes):
            return text[:length]
    return text


def _draw_caption(image: Image.Image, text: str, background: str) -> None:
    _draw_text_box(image, _lay_out_text(image, text, 0, image.height, max(image.size) / 40), background)


def _lay_out_text(image: Image.Image, text: str, left: float, bottom: float, font_size: float) -> TextBox:
    """Return `text` with its lower left corner at (`left`, `bottom`), shifted to stay inside `image`."""
    font = _load_font(max(MIN_FONT_SIZE, round(font_size)))
    width = font.getlength(text) + 2 * PADDING
    # With a descender, so that all labels of one size have one height.
    height = font.getbbox("Ag")[3] + PADDING
    left = max(0, min(left, image.width - width))
    top = max(0, bottom - height)
    return TextBox(text, font, Rectangle(left, top, left + width, top + height))


@cache
def _load_font(size: int) -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(size)


def _draw_text_box(image: Image.Image, text_box: TextBox, background: str) -> None:
    grey_level = cast(int, ImageColor.getcolor(background, "L"))
    draw = ImageDraw.Draw(image)
    draw.rectangle(text_box.bounds, background)
    position = text_box.bounds.left + PADDING, text_box.bounds.top
    draw.text(position, text_box.text, "black" if grey_level > MAX_DARK_LEVEL else "white", text_box.font)
