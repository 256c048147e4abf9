import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from PIL import Image

import emospike
from emospike import EmospikeError
from media import write_sample_file

MANIFESTS = {
    "clean": "path,label,subject\nin/a.png,anger,007\nin/b.png,sadness,NA\n",
    "excel": "\ufeffPath;LABEL;Subject;\r\nin\\a.png;Angry;007;\r\n;;;\r\nin\\b.png;sad;NA;\r\n",
    "typed": "My study, 2nd try\n\n path , label , subject\n./in/a.png, angry, 007\n\nin/b.png , Sad , NA",
    "tabs": 'speaker\temotion\tfile\n"007"\tanger\tin/a.png\nNA\tsadness\tin/b.png\n',
}


@pytest.mark.parametrize("style", [*MANIFESTS, "xlsx"])
def test_each_manifest_style_gives_the_same_table(style, tmp_path):
    paths = [write_sample_file(tmp_path / "in" / name).as_posix() for name in ("a.png", "b.png")]
    if style == "xlsx":
        manifest = tmp_path / "m.xlsx"
        rows = [line.split(",") for line in MANIFESTS["clean"].split()]
        pd.DataFrame([["Title", "", ""], *rows]).to_excel(manifest, header=False, index=False)
    else:
        manifest = write_sample_file(tmp_path / "m.csv", MANIFESTS[style])
    assert emospike.load_dataset(manifest).table[["path", "label", "subject"]].to_numpy().tolist() == [
        [paths[0], "anger", "007"],
        [paths[1], "sadness", "NA"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,anger", "no header"),
        ("path,label,Label\na.png,x,y", "more than one column"),
        ("path,label\na.png,x\na.png,y", "different labels"),
        ("path,label\na.png,x,y", "line 2: more cells"),
        ("path,label,split\na.png,x,spare", "split 'spare'"),
    ],
)
def test_ambiguous_manifests_name_the_cause(text, message, tmp_path):
    write_sample_file(tmp_path / "a.png")
    with pytest.raises(EmospikeError, match=message):
        emospike.load_dataset(write_sample_file(tmp_path / "m.csv", text))


def test_inspect_lists_every_problem_at_once(cli, demo):
    names = "anger/1.png", "anger/2.png", "anger/3.png", "anger/4.png", "fear/1.png"
    for name, face in zip(names, demo("faces").samples[::31], strict=False):
        write_sample_file(Path("d", name), "")
        Image.open(face).save(Path("d", name))
    shutil.copy("d/anger/1.png", "d/fear/copy.png")
    write_sample_file(Path("d/fear/empty.png"), "")
    Image.linear_gradient("L").save("d/fear/sky.png")
    report = cli("data", "inspect", "d", "--json")
    assert [entry["reason"][:13] for entry in report["skipped"]] == ["the file is e", "no face found"]
    assert report["duplicates"][0]["labels"] == ["anger", "fear"]
    assert "imbalanced" in report["problems"][-1]
    assert "sky.png" in cli("data", "inspect", "d")


def write_manifest(directory, labels):
    lines = [f"{write_sample_file(directory / f'{index}.png').name},{label}" for index, label in enumerate(labels)]
    return write_sample_file(directory / "m.csv", "\n".join(["path,label", *lines]))


def test_continuous_labels_are_rejected_unless_named_as_classes(tmp_path):
    manifest = write_manifest(tmp_path, ["1.00", "2.33", "2.33"])
    with pytest.raises(EmospikeError, match=r"2\.33 are continuous"):
        emospike.load_dataset(manifest)
    data = emospike.load_dataset(manifest, ["1", "2.33"])
    assert len(data) == 3
    with pytest.raises(EmospikeError, match=r"2\.33 are continuous"):
        emospike.SVMClassifier().fit(data.samples, data.labels.astype(float))


def test_punctuation_and_full_width_letters_add_no_class(tmp_path):
    full_width = "".join(chr(ord(letter) + 0xFEE0) for letter in "angry")
    manifest = write_manifest(tmp_path, ["angry.", full_width, "Angry!", "tired", "tired."])
    assert emospike.load_dataset(manifest).classes == ["anger", "tired"]


@pytest.fixture
def workbook_path(tmp_path):
    """An .xlsx manifest of two images, the second of which has an error cell as its label."""
    workbook = openpyxl.Workbook()
    for row in [
        ("path", "label"),
        (write_sample_file(tmp_path / "a.png").name, "sad"),
        (write_sample_file(tmp_path / "b.png").name, "#N/A"),
    ]:
        workbook.active.append(row)
    path = tmp_path / "m.xlsx"
    workbook.save(path)
    return path


def test_a_row_with_an_error_cell_is_skipped(workbook_path):
    data = emospike.load_dataset(workbook_path)
    assert len(data) == 1
    assert "line 3" in data.skipped[0]["reason"]


def test_a_corrupt_workbook_is_named_in_the_error(workbook_path):
    content = workbook_path.read_bytes()
    start = content.index(b"sheet1.xml") + 20
    workbook_path.write_bytes(content[:start] + bytes(40) + content[start + 40 :])
    with pytest.raises(EmospikeError, match=r"m\.xlsx: not an xlsx workbook, or a damaged one"):
        emospike.load_dataset(workbook_path)
