from itertools import combinations
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from emospike.inference import overlays

SCORES = {"surprise": 0.6, "surly": 0.3, "sadness": 0.1}
BOXES = st.tuples(st.integers(0, 380), st.integers(0, 280), st.integers(20, 120))


def draw_text_boxes(boxes, size=(400, 300)):
    rows = [{"box": [left, top, side, side], "label": "surprise", "scores": SCORES} for left, top, side in boxes]
    with patch.object(overlays, "_draw_text_box") as draw_text_box:
        overlays.draw_predictions(Image.new("RGB", size), rows, {"surprise": "red"})
    return [call.args[1] for call in draw_text_box.call_args_list]


@given(st.lists(BOXES, min_size=2, max_size=40))
def test_no_label_covers_another(boxes):
    text_boxes = draw_text_boxes(boxes)
    assert text_boxes
    assert not any(first.bounds.intersects(second.bounds) for first, second in combinations(text_boxes, 2))


def test_single_face_gets_its_class_and_probability():
    assert [text_box.text for text_box in draw_text_boxes([(100, 100, 30)])] == ["surprise 60%"]


def test_each_face_of_a_dense_crowd_gets_an_unambiguous_abbreviation():
    boxes = [(left, top, 34) for left in range(0, 360, 36) for top in range(0, 252, 36)]
    assert [text_box.text for text_box in draw_text_boxes(boxes, (360, 252))] == ["surp"] * len(boxes)
