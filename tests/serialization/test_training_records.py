"""Every saved model has a record of its training data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import emospike
from emospike import EmospikeError
from emospike.encoders import registry
from emospike.serialization.training_record import TrainingRecord
from tiny import tiny


def evaluate_run(cli, run, dataset="demo-faces"):
    """Return the subjects that `eval --run` tests, and the `shares_subjects` value of its result."""
    output = cli("eval", dataset, "--run", run, "--json")
    predictions = pd.read_csv(f"{output['run']}/predictions.csv")
    return set(predictions.subject), output["results"][0]["shares_subjects"]


def fit_on_subject(data, subject, model_name="svm"):
    mask = data.subjects == subject
    return tiny(model_name, "faces").fit(data.samples[mask], data.labels[mask])


def test_record_is_replaced_with_its_model_and_saved_with_its_copies(cli, demo):
    data = demo("faces")
    first, second, *rest = np.unique(data.subjects)
    fit_on_subject(data, first).save("run")
    assert evaluate_run(cli, "run")[0] == {second, *rest}

    fit_on_subject(data, second, "stdp").save("run", overwrite=True)
    loaded = emospike.load("run")
    assert len(list(Path("run").glob("*.safetensors"))) == 2
    shutil.rmtree("run")
    loaded.save("resaved")
    loaded.lesioned("neurons", 0.5).save("lesioned")
    assert evaluate_run(cli, "resaved")[0] == {first, *rest}
    assert evaluate_run(cli, "lesioned")[0] == {first, *rest}


def test_people_are_identified_by_near_duplicates_or_by_the_names_passed_to_fit(cli, demo):
    data = demo("faces")
    first, second, *rest = np.unique(data.subjects)
    rows = np.flatnonzero(data.subjects == first)[::3]
    mirrored = [np.array(Image.open(path))[:, ::-1] for path in data.samples[rows]]
    tiny("svm", "faces").fit(mirrored, data.labels[rows]).save("unnamed")
    assert evaluate_run(cli, "unnamed") == ({second, *rest}, None)

    tiny("svm", "faces").fit(mirrored, data.labels[rows], subjects=[second.upper()] * len(rows)).save("named")
    assert evaluate_run(cli, "named") == ({first, *rest}, False)  # duplicates do not merge named subjects


@pytest.mark.parametrize(
    ("subjects", "message"), [(["a"], "subjects of shape"), (["a", None], r"subject is missing.*subjects\[1\]")]
)
def test_invalid_subjects_are_rejected(subjects, message):
    images = [np.zeros((48, 48), np.uint8)] * 2
    with pytest.raises(EmospikeError, match=message):
        tiny("svm", "faces").fit(images, ["anger", "fear"], subjects=subjects)


def test_format_1_record_excludes_its_samples_and_subjects_from_testing(cli, demo):
    data = demo("faces")
    first, second, *rest = np.unique(data.subjects)
    fit_on_subject(data, first).save("run")
    record_path = Path("run/training.json")
    record = {
        "format": 1,
        "digests": data.table.digest[data.subjects == first].tolist(),
        "identity": "",
        "data": "old",
        "layout": "manifest",
        "protocol": "subjects",
        "subjects": [second],
    }
    record_path.write_text(json.dumps(record))
    emospike.load("run").save("resaved")
    assert evaluate_run(cli, "run") == (set(rest), False)
    assert evaluate_run(cli, "resaved") == (set(rest), False)

    record_path.write_text('{"format": 1, "subjects": 3}')
    assert "training.json: damaged at subjects" in cli("eval", "demo-faces", "--run", "run", fails=True)

    record_path.unlink()
    assert evaluate_run(cli, "run") == ({first, second, *rest}, None)


def test_split_that_shares_people_is_reused_only_on_request(cli, demo):
    table = demo("faces").table[["path", "label", "subject"]][:126]
    is_test = (table.index % 2) | (table.index >= 84)
    table.assign(split=np.where(is_test, "test", "train")).to_csv("split.csv")
    options = ["--protocol", "official", "--json"]
    (training_result,) = cli("train", "split.csv", "--model", "svm", "--out", "run", *options)["results"]
    (evaluation_result,) = cli("eval", "split.csv", "--run", "run", *options)["results"]
    assert evaluation_result["confusion"] == training_result["confusion"]
    assert evaluation_result["shares_subjects"]
    assert training_result["shares_subjects"]
    assert evaluate_run(cli, "run", "split.csv") == ({table.subject[125]}, False)


def test_sample_rate_is_saved_and_can_be_changed_after_loading(demo, tmp_path):
    data = demo("speech")
    recordings = [soundfile.read(path, dtype="float32") for path in data.samples[:30]]
    waveforms = [waveform for waveform, _ in recordings]
    sample_rate = recordings[0][1]
    with pytest.raises(EmospikeError, match="rate"):
        emospike.SVMClassifier().fit(waveforms, data.labels[:30])

    emospike.SVMClassifier(sample_rate=sample_rate).fit(waveforms, data.labels[:30]).save(tmp_path)
    model = emospike.load(tmp_path)
    np.testing.assert_allclose(model.class_scores(waveforms[:3]), model.class_scores(data.samples[:3]), atol=1e-4)

    overridden = emospike.load(tmp_path, model=emospike.SVMClassifier(sample_rate=8000, device="cpu"))
    assert (overridden.sample_rate, overridden.device) == (8000, "cpu")

    expected = model.class_scores([(waveforms[0], 2 * sample_rate)])
    np.testing.assert_array_equal(model.set_params(sample_rate=2 * sample_rate).class_scores(waveforms[:1]), expected)


def test_load_rejects_an_encoder_whose_output_has_changed(demo, tmp_path, monkeypatch):
    data = demo("faces")
    fit_on_subject(data, data.subjects[0]).save(tmp_path)
    hog_class = type(registry.create("hog"))
    original_call = hog_class.__call__
    monkeypatch.setattr(hog_class, "__call__", lambda self, sample: original_call(self, sample) ** 2)
    with pytest.raises(EmospikeError, match="'hog' is not the one"):
        emospike.load(tmp_path)


def test_a_merged_record_has_the_perceptual_hashes_of_both_once(demo):
    data = demo("faces").select(np.arange(6))
    first, second = (TrainingRecord.from_dataset(data.select(rows)) for rows in np.split(np.arange(6), 2))
    merged = first.merge(second).merge(first)
    assert sorted(merged.perceptual_hashes.tolist()) == sorted(data.perceptual_hashes.tolist())
