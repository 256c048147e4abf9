"""Rendered faces. People differ in shape and skin tone; classes differ in brows, eyes and mouth."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

SUFFIX = ".png"
TAKE_COUNT = 6
# Brow slant, brow height, eye opening, mouth curve, mouth opening.
CLASSES = {
    "anger": (0.09, -0.03, 0.6, -0.02, 0.01),
    "disgust": (0.04, -0.04, 0.4, -0.08, 0.08),
    "fear": (-0.07, 0.04, 1.4, -0.04, 0.09),
    "happiness": (0.0, 0.0, 0.8, 0.13, 0.08),
    "neutral": (0.0, 0.0, 1.0, 0.0, 0.01),
    "sadness": (-0.08, 0.0, 0.7, -0.11, 0.01),
    "surprise": (0.0, 0.09, 1.6, 0.0, 0.22),
}
CANVAS_SIZE = 192
IMAGE_SIZE = 48


class Person(NamedTuple):
    """A grey level from 0 to 255, and sizes and positions in coordinates that span the canvas from -1 to 1."""

    half_width: float
    skin_level: float
    eye_x: float
    mouth_half_width: float
    mouth_y: float


def draw_person(rng: np.random.Generator) -> Person:
    """Return a person with parameters drawn from `rng`."""
    return Person(*rng.uniform([0.72, 130, 0.3, 0.27, 0.42], [0.9, 225, 0.4, 0.38, 0.52]))


def write(path: Path, person: Person, label: str, rng: np.random.Generator) -> None:
    """Write one greyscale image of `person` with the expression `label` to `path`."""
    expression = np.array(CLASSES[label]) * rng.uniform(0.75, 1.2, 5)
    brow_slant, brow_height, eye_opening, mouth_curve, mouth_opening = expression
    image = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE), int(rng.uniform(20, 90)))
    draw = ImageDraw.Draw(image)
    draw.ellipse(_to_pixels((-person.half_width, -0.97), (person.half_width, 0.97)), fill=int(person.skin_level))
    for direction in (-1, 1):
        eye_x = direction * person.eye_x
        _draw_eye(draw, eye_x, eye_opening)
        inner_end = (eye_x - direction * 0.17, -0.43 - brow_height + brow_slant)
        outer_end = (eye_x + direction * 0.17, -0.43 - brow_height - brow_slant)
        draw.line(_to_pixels(inner_end, outer_end), fill=35, width=6)
    nose = _to_pixels((0, -0.1), (-0.06, 0.18), (0.05, 0.2))
    draw.line(nose, fill=int(person.skin_level * 0.6), width=3)
    _draw_mouth(draw, person, mouth_curve, mouth_opening)

    image = image.rotate(rng.normal(0, 3), Image.Resampling.BILINEAR, translate=tuple(rng.normal(0, 3, 2)))
    pixels = np.asarray(image.resize((IMAGE_SIZE, IMAGE_SIZE))) + rng.normal(0, 4, (IMAGE_SIZE, IMAGE_SIZE))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def _draw_eye(draw: ImageDraw.ImageDraw, x: float, opening: float) -> None:
    half_height = 0.07 * opening
    eye_box = _to_pixels((x - 0.15, -0.2 - half_height), (x + 0.15, -0.2 + half_height))
    draw.ellipse(eye_box, fill=245, outline=30, width=2)
    pupil_box = _to_pixels((x - 0.05, -0.2 - half_height * 0.7), (x + 0.05, -0.2 + half_height * 0.7))
    draw.ellipse(pupil_box, fill=20)


def _draw_mouth(draw: ImageDraw.ImageDraw, person: Person, curve: float, opening: float) -> None:
    positions = np.linspace(-1, 1, 21)
    x = positions * person.mouth_half_width
    centre_y = person.mouth_y + curve * (0.5 - positions**2) * 1.6
    half_heights = opening * np.sqrt(1 - positions**2) * 0.8
    upper_lip = list(zip(x, centre_y - half_heights, strict=True))
    lower_lip = list(zip(x, centre_y + half_heights, strict=True))
    outline = _to_pixels(*upper_lip, *reversed(lower_lip))
    draw.line(outline, fill=40, width=4)
    draw.polygon(outline, fill=40)


def _to_pixels(*points: tuple[float, float]) -> list[float]:
    """Convert (x, y) `points` from -1..1 to a flat list of canvas coordinates."""
    return ((np.ravel(points) + 1) * CANVAS_SIZE / 2).tolist()
