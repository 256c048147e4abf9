"""Configuration files: variants, grids, options, and the bundled studies of the papers."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike import EmospikeError
from emospike.configuration.parameter_grids import expand_grid, format_point
from emospike_cli.configs import PAPER_CONFIG_DIRECTORY
from emospike_cli.values import parse_assignment

QUICK_FLAGS = ["--classes", "sad,fear", "--folds", 2, "--json"]
VARIANTS_TOML = """
model = "svm"
c = 2
hog.cell = 12
noise = "gaussian:0.1"
folds = 3

[variants.Plain]
[variants."Soft, v1.5"]
c = 0.01
seed = 4
[variants.matched]
preset = "matched"
noisy_copies = 0
"""
SEEN_SETTINGS = ["epochs=1", "eye-clip.size=16", "test_windows=1"]
FACE_SETTINGS = [
    "features=4",
    "face-crop.size=32",
    "backbone=test_resnet",
    "pretrained=false",
    "backbone_size=32",
    "epochs=1",
]
SPEECH_SETTINGS = ["features=4", "time=50", "channels=2,2,2", "epochs=1", "mfcc.frames=60", "window=60"]
# By name: the command, the modality, the settings that make the study fast, and the expected number of results.
PAPER_STUDIES = {
    "seen-ablations": ("eval", "eyes", [*SEEN_SETTINGS, "clip=E4-S3"], 18),
    "seen-clips": ("eval", "eyes", SEEN_SETTINGS, 6),
    "seen-nmnist": ("eval", "eyes", SEEN_SETTINGS, 1),
    "stdp-faces": ("eval", "faces", FACE_SETTINGS, 3),
    "stdp-speech": ("eval", "speech", SPEECH_SETTINGS, 3),
    "stdp-parameters": ("sweep", "speech", ["features=2", "time=50", "mfcc.frames=60"], 1),
    "stdp-cross-faces": ("cross-eval", "faces", FACE_SETTINGS, 6),
    "stdp-cross-speech": ("cross-eval", "speech", SPEECH_SETTINGS, 6),
    "stdp-noise-faces": ("eval", "faces", FACE_SETTINGS, 30),
    "stdp-noise-speech": ("eval", "speech", SPEECH_SETTINGS, 30),
    "diehl-cook": ("eval", "faces", ["epochs=0", "time=5", "min_spikes=0"], 4),
}


def summarize_models(study):
    return {name: (model["preset"], model["settings"]["c"], model["seed"]) for name, model in study["models"].items()}


def test_variants_override_the_shared_settings(cli):
    Path("study.toml").write_text(VARIANTS_TOML)
    study = cli("eval", "demo-faces", "--config", "study.toml", *QUICK_FLAGS)
    expected = {"Plain": ("default", 2, 0), "Soft, v1.5": ("default", 0.01, 4), "matched": ("matched", 2, 0)}
    assert summarize_models(study) == expected
    assert [row["noise"] for row in study["results"]] == [None, "gaussian:0.1"] * 3
    assert "2 folds" in study["notes"][0]


def test_flags_select_and_override_a_variant(cli):
    Path("study.toml").write_text(VARIANTS_TOML)
    study = cli("eval", "demo-faces", "--config", "study.toml", "--model", "Soft, v1.5", "--set", "c=5", *QUICK_FLAGS)
    assert summarize_models(study) == {"Soft, v1.5": ("default", 5, 4)}


def test_grid_applies_to_each_variant_and_prints_as_columns(cli):
    Path("study.toml").write_text('model = "svm"\nvariants = {a = {}, b = {c = 9}}\ngrid.hog.cell = [12, 16]')
    arguments = ["eval", "demo-faces", "--config", "study.toml", *QUICK_FLAGS]
    models = cli(*arguments)["models"]
    assert len(models) == 4
    assert models["b, hog.cell=16"]["encoders"]["hog"]["cell"] == 16
    assert re.search(r"hog.cell=12 WAR +hog.cell=12 UAR +hog.cell=16 WAR.*\na .*\nb ", cli(*arguments[:-1]))


def test_start_model_determines_the_model_kind(cli):
    settings = ["--set", "channels=2", "--set", "pooling=4"]
    flags = ["--set", "epochs=1", "--classes", "sad,fear"]
    cli("train", "demo-faces", "--model", "lif", *settings, *flags, "--out", "project/first")
    Path("project/study.toml").write_text('variants.onward.start = "first"')
    for arguments in (["--from", "project/first"], ["--config", "project/study.toml"]):
        study = cli("train", "demo-faces", *arguments, *flags, "--json")
        (model,) = study["models"].values()
        assert model["model"] == "lif"
        assert model["settings"]["channels"] == [2]
    assert "--from" in cli("eval", "demo-faces", "--run", "project/first", "--from", "project/first", fails=True)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", "eval --model svm --model SVM", "named twice"),
        ("", "sweep --model svm --grid c=3,3,5", "c=3 twice"),
        ("", "sweep --model svm --grid c=3,3.0", "the same model"),
        ("", "sweep --model svm --grid c=3 --set c=1", "both --set and --grid"),
        ("", "sweep --model svm", "needs --grid"),
        ("[variants.a]\nmodel = 'svm'\nfeatures = 3", "eval", "a: svm has no setting 'features'"),
        ("[variants.a]\nmodel = 'svm'\nstdp.features = 3", "eval", "for another model"),
        ("[variants.a]\nfolds = 3", "eval", "whole study"),
        ("model = ['svm', 'stdp']\n[variants.a]", "eval", "needs one model"),
        ("variants = ['a']", "eval", "[variants.NAME]"),
        ("grid.c = 3", "eval", "list of values"),
        ("c = 1\nC = 2", "eval", "c twice"),
        ("folds = 3", "train", "train has no --folds"),
        ("protocol = 'best'", "eval", "--protocol"),
        ("[variants.a]\n[variants.b]", "train", "takes one --model"),
        ("by = 'subject:1-2'", "eval", "no numbers"),
    ],
)
def test_invalid_study_is_rejected(text, arguments, message, cli):
    Path("study.toml").write_text(text)
    assert message in cli(*arguments.split(), "demo-faces", "--config", "study.toml", fails=True)


@pytest.mark.parametrize(("value", "expected"), [("3", (3,)), ("3,5", (3, 5)), ("[3, 7]", (3, 7)), (5, (5,))])
def test_constructor_accepts_lists_in_command_line_syntax(value, expected):
    assert emospike.SEENClassifier(scales=value).resolve("eyes")[0].scales == expected


@given(st.lists(st.integers(0, 3) | st.lists(st.integers(0, 3), min_size=1, max_size=2), min_size=1, max_size=4))
def test_grid_rejects_duplicates_and_its_labels_parse_back(values):
    if any(values.count(value) > 1 for value in values):
        with pytest.raises(EmospikeError, match="twice"):
            expand_grid({"k": values})
    else:
        assert [parse_assignment(format_point(point))[1][0] for point in expand_grid({"k": values})] == values


def test_every_bundled_study_is_tested_and_documented():
    manual = (Path(__file__).parents[2] / "docs/papers.md").read_text()
    bundled_names = {file.stem for file in PAPER_CONFIG_DIRECTORY.iterdir()}
    assert set(PAPER_STUDIES) == bundled_names
    assert set(re.findall(r"--config ([a-z-]+)", manual)) == bundled_names


@pytest.mark.parametrize("name", PAPER_STUDIES)
def test_bundled_study_runs_on_synthetic_data(name, cli, demo):
    command, modality, settings, result_count = PAPER_STUDIES[name]
    if "backbone=test_resnet" in settings:
        pytest.importorskip("timm")
    table = demo(modality).table.drop_duplicates(["subject", "label"])[["path", "label", "subject"]]
    if modality != "faces":
        table = table[table.label.isin(table.label.unique()[:2])]
    subject_ids = table.subject.str[1:].astype(int)
    table = table.assign(
        sex=(subject_ids % 2).map({0: "man", 1: "woman"}),
        age=22 + subject_ids,
        split=(subject_ids % 2).map({0: "train", 1: "test"}),
    )
    table[subject_ids < 4].to_csv("a.csv")
    table[subject_ids > 7].to_csv("b.csv")
    if command == "cross-eval":
        arguments = ["b.csv"]
    elif command == "sweep" or name == "seen-nmnist":
        arguments = ["--folds", 2]
    else:
        arguments = ["--protocol", "official"]  # This trains each model only once.
    flags = [word for setting in settings for word in ("--set", setting)]
    study = cli(command, "a.csv", *arguments, "--config", name, *flags, "--json")
    assert len(study["results"]) == result_count
    if name == "seen-clips":
        groups = study["results"][0]["by"]["age:19-23,24-28"]
        assert {ages: group["n_test"] for ages, group in groups.items()} == {"19–23": 2, "24–28": 2}
