"""A generated layout loads as its ground truth, or raises an ambiguity error whose options select it."""

import re
import shlex
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emospike
from emospike import EmospikeError
from emospike.data.corpora import class_directories
from emospike.data.labels import get_label_key
from emospike.data.subject_inference import AmbiguousPeopleError, find_person_field
from media import write_sample_file

NAMES = ["Anna", "Ben", "Dev", "May", "José", "Frank", "Gus", "Hana", "Ivo", "Jun"]
PERSON_NAME_LISTS = [NAMES, [name.lower() for name in NAMES]] + [
    [template.format(number) for number in range(1, 11)]
    for template in ("P{:02}", "p{}", "S{:02}", "speaker{}", "Actor_{:02}", "kid{}", "{:03}")
]
CLASS_LISTS = [["angry", "happy", "sad"], ["positive", "negative"], ["tired", "awake", "hungry"]]
DISTRACTORS = [
    ["session1", "session2"],
    ["visit_1", "visit_2", "visit_3"],
    ["2024-03-01", "2024-04-17"],
    ["20240301_101500", "20231224_183000"],
    ["01.03.2024", "17.04.2024"],
    ["home", "studio"],
    ["iphone", "canon", "laptop"],
    ["PXL", "DSCN"],
    ["cam1", "cam2"],
    ["a", "b"],
]


@st.composite
def generate_layouts(draw):
    """Return a table of `path`, `label` and `person`, with the fields at random levels and in random order."""
    fields = {"label": draw(st.sampled_from(CLASS_LISTS))}
    if draw(st.integers(0, 4)):
        fields["person"] = draw(st.sampled_from(PERSON_NAME_LISTS))[: draw(st.integers(2, 10))]
    distractors = draw(st.lists(st.sampled_from(DISTRACTORS), max_size=2, unique_by=tuple))
    fields |= {f"distractor{index}": values for index, values in enumerate(distractors)}
    order = draw(st.permutations(list(fields)))
    levels = {name: draw(st.integers(0, 2 if name == "label" else 3)) for name in order}
    separator = draw(st.sampled_from("_- "))
    has_global_index = draw(st.booleans())
    rows = []
    for index, (take, *values) in enumerate(product((1, 2), *fields.values())):
        row = dict(zip(fields, values, strict=True))
        parts = [[row[name] for name in order if levels[name] == level] for level in range(4)]
        parts[3].append(str(1000 + index) if has_global_index else f"take{take}")
        rows.append(row | {"path": "/".join(separator.join(part) for part in parts if part) + ".wav"})
    return pd.DataFrame(rows)


def list_options(error, option):
    return [shlex.split(value)[0] for value in re.findall(rf"{option} ('[^']*'|\S+)", str(error))]


def compute_partition(values):
    return pd.factorize(pd.Series(values))[0].tolist()


def scan_labels(paths, classes=()):
    return [
        get_label_key(row.get("label", ""))
        for row in class_directories.scan(Path(), paths, set(map(get_label_key, classes)))
    ]


@settings(max_examples=300)
@given(generate_layouts())
def test_classes_are_correct_or_reported_as_ambiguous(layout):
    paths = layout.path.tolist()
    expected = layout.label.map(get_label_key).tolist()
    try:
        assert scan_labels(paths) == expected
    except EmospikeError as error:
        assert "--classes" in str(error)
        assert scan_labels(paths, layout.label.unique()) == expected


@settings(max_examples=300)
@given(generate_layouts())
def test_people_are_correct_or_reported_as_ambiguous(layout):
    paths = layout.path.tolist()
    expected = compute_partition(layout.person) if "person" in layout else None
    try:
        field = find_person_field(paths, layout.label.tolist())
    except AmbiguousPeopleError as error:
        rules = list_options(error, "--subjects")
        assert "none" in rules
        values_by_rule = [[match and match[1] for match in map(re.compile(rule).search, paths)] for rule in rules]
        assert expected is None or expected in map(compute_partition, values_by_rule)
    else:
        assert (field and compute_partition(field.keys)) == expected


@pytest.mark.parametrize(
    "templates",
    [
        ["2024-{month:02}-{day:02}_take{index}.flac"],
        ["IMG_2024{month:02}{day:02}_10{day:02}00.jpg"],
        ["PTT-2024{month:02}{day:02}-WA{day:04}.opus", "WhatsApp Audio 2024-{month:02}-{day:02} at 10.15.{day:02}.ogg"],
        ["PXL_2024{month:02}{day:02}_101500{index:03}.jpg", "DSCN_{index:04}.JPG"],
        ["2024/{month:02}/{day:02}/Recording ({index}).m4a"],
        ["{day} March 2024 {index}.wav", "New Recording {day}.m4a"],
    ],
)
def test_dates_and_device_prefixes_are_not_people(templates):
    labels = ["sad", "happy", "angry"] * 40
    paths = []
    for index, label in enumerate(labels):
        template = templates[index % len(templates)]
        file_name = template.format(month=3 + index % 13 // 12, day=1 + index % 28, index=index)
        paths.append(f"{label}/{file_name}")
    assert find_person_field(paths, labels) is None


def write_corpus(root, get_path, names=NAMES[:5]):
    for index, (name, label, _) in enumerate(product(names, ["sad", "happy"], range(2))):
        write_sample_file(root / f"{get_path(name, label, index)}.png")
    return root


def test_a_person_called_dev_is_not_a_split(tmp_path):
    data = emospike.load_dataset(write_corpus(tmp_path, "{}/{}/{}".format))
    assert (len(data), data.table.person.nunique(), "split" in data.table) == (20, 5, False)


def test_eval_beside_train_is_the_test_split_or_else_validation(tmp_path):
    root = write_corpus(tmp_path, "{}/{}/{}".format, ["train", "eval"])
    assert emospike.load_dataset(root).table.split.value_counts().to_dict() == {"train": 4, "test": 4}
    write_corpus(root, "{}/{}/{}".format, ["test"])
    assert set(emospike.load_dataset(root).table.split) == {"train", "validation", "test"}


def test_an_unknown_directory_beside_train_is_an_error(tmp_path):
    with pytest.raises(EmospikeError, match=r"4 of 8 files, such as .*unseen.* are in no train"):
        emospike.load_dataset(write_corpus(tmp_path, "{}/{}/{}".format, ["train", "unseen"]))


@pytest.mark.parametrize("nested_count", [2, 18])
def test_files_in_a_subdirectory_of_a_class_load(nested_count, tmp_path):
    write_corpus(tmp_path, lambda _, label, index: f"{label}/{'more/' if index < nested_count else ''}{index}")
    data = emospike.load_dataset(tmp_path)
    assert (len(data), data.classes, data.skipped) == (20, ["happiness", "sadness"], [])


def test_skipping_over_a_fifth_of_the_files_needs_the_classes_named(tmp_path):
    write_corpus(tmp_path, lambda _, label, index: f"{label}/{index}" if index > 4 else index)
    with pytest.raises(EmospikeError, match="5 of 20 files"):
        emospike.load_dataset(tmp_path)
    assert len(emospike.load_dataset(tmp_path, ["sad", "happy"])) == 15


def test_the_options_in_an_ambiguity_error_resolve_it(tmp_path):
    write_corpus(tmp_path, lambda name, label, index: f"{name}_{label}/{'ab'[index % 2]}_{index}")
    with pytest.raises(EmospikeError, match="2 classes of 10 files") as class_error:
        emospike.load_dataset(tmp_path)
    classes = list_options(class_error.value, "--classes")[0].split(",")
    with pytest.raises(EmospikeError, match=r"5 people such as Anna \(4\)") as subject_error:
        emospike.load_dataset(tmp_path, classes)
    data = emospike.load_dataset(tmp_path, classes, subjects=list_options(subject_error.value, "--subjects")[0])
    assert (data.classes, set(data.subjects)) == (["happiness", "sadness"], set(NAMES[:5]))


def test_without_people_each_sample_is_its_own_group(tmp_path):
    data = emospike.load_dataset(write_corpus(tmp_path, lambda _, label, index: f"{label}/{index}"))
    assert (data.table["person"].nunique(), data.has_people, data.describe()["people"]) == (20, False, {})
