"""The estimator contract: fitting, prediction, saving and loading, for every built-in model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold

import emospike
from emospike import EmospikeError
from emospike.utils.progress import use_progress_listener
from tiny import TINY, tiny

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


def check_fit_is_reproducible(model, training_data, samples, scores):
    np.testing.assert_array_equal(clone(model).fit(*training_data).class_scores(samples), scores)


def check_scores_are_independent_of_the_batch(model, samples, scores):
    np.testing.assert_array_equal(model.class_scores(samples[2:3])[0], scores[2])


def check_transform(model, samples):
    features = model.transform(samples)
    assert features.ndim == 2
    assert len(features) == len(samples)
    assert np.ptp(features, axis=0).any()


def check_save_and_load(model, samples, scores, directory):
    model.save(directory)
    np.testing.assert_array_equal(emospike.load(directory, "cpu").class_scores(samples), scores)
    with pytest.raises(EmospikeError, match="already holds a model"):
        model.save(directory)


def check_lesions_change_only_the_copy(model, samples, scores):
    assert not np.array_equal(model.lesioned("synapses", 0.9).class_scores(samples), scores)
    np.testing.assert_array_equal(model.lesioned("neurons", 0).class_scores(samples), scores)
    np.testing.assert_array_equal(model.class_scores(samples), scores)


@pytest.mark.parametrize(("name", "modality"), TINY)
def test_estimator_contract(name, modality, demo, tmp_path):
    """The checks share one test, so that parallel workers do not each fit the model."""
    data = demo(modality)
    training_data = data.samples[:45], data.labels[:45]
    model = tiny(name, modality).fit(*training_data)
    samples = data.samples[::-7][:5]
    scores = model.class_scores(samples)
    assert np.ptp(scores, axis=0).any()

    check_fit_is_reproducible(model, training_data, samples, scores)
    check_scores_are_independent_of_the_batch(model, samples, scores)
    check_transform(model, samples)
    check_save_and_load(model, samples, scores, tmp_path)
    assert (model.cost(samples[:1]).get("spikes", 0) > 0) == model.spiking
    if model.spiking:
        check_lesions_change_only_the_copy(model, samples, scores)


@pytest.mark.parametrize("archive", sorted(SAVED_DIRECTORY.glob("*.zip")), ids=lambda path: path.stem)
def test_models_saved_by_earlier_releases_give_the_same_scores(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    scores_by_file = json.loads((tmp_path / "scores.json").read_text())
    samples = [tmp_path / name for name in scores_by_file]
    expected = list(scores_by_file.values())
    scores = emospike.load(tmp_path, "cpu").class_scores(samples)
    np.testing.assert_allclose(scores, expected, atol=0.05 * np.ptp(expected))

    model = emospike.load(tmp_path, "cpu")
    assert clone(model).resolve(model.modality_)[0] == model.settings_
    model.save(tmp_path / "resaved")
    np.testing.assert_array_equal(emospike.load(tmp_path / "resaved", "cpu").class_scores(samples), scores)


@pytest.mark.parametrize(("shuffle_labels", "min_accuracy", "max_accuracy"), [(False, 0.7, 1), (True, 0.04, 0.25)])
def test_accuracy_is_above_chance_only_with_true_labels(shuffle_labels, min_accuracy, max_accuracy, demo):
    data = demo("faces")
    labels = np.random.default_rng(0).permutation(data.labels) if shuffle_labels else data.labels
    is_training = data.subjects < "s06"
    model = tiny("stdp", "faces", features=16).fit(data.samples[is_training], labels[is_training])
    accuracy = model.score(data.samples[~is_training], labels[~is_training])
    assert min_accuracy <= accuracy <= max_accuracy


def test_stdp_kernels_are_learned_independently_of_the_labels(demo):
    data = demo("faces")
    samples = data.samples[:50]
    kernels = tiny("stdp", "faces").fit(samples, data.labels[:50]).kernels()
    relabelled_kernels = tiny("stdp", "faces").fit(samples, data.labels[50:0:-1]).kernels()
    initial_kernels = tiny("stdp", "faces", learning_rate=0).fit(samples, data.labels[:50]).kernels()
    np.testing.assert_array_equal(kernels, relabelled_kernels)
    assert not np.allclose(kernels, initial_kernels)


def test_grid_search_accepts_arrays(demo):
    from PIL import Image

    data = demo("faces")
    images = np.stack([Image.open(path) for path in data.samples[:126]])
    search = GridSearchCV(tiny("stdp", "faces"), {"features": [1, 16]}, cv=GroupKFold(2))
    search.fit(images, data.labels[:126], groups=data.subjects[:126])
    assert search.best_params_ == {"features": 16}
    np.testing.assert_array_equal(search.predict_proba(images[:3]), search.predict_proba(data.samples[:3]))


@pytest.mark.parametrize(("name", "modality"), [("lif", "speech"), ("seen", "eyes")])
def test_interrupted_fit_resumes_to_the_same_weights(name, modality, demo, tmp_path):
    data = demo(modality)
    training_data = data.samples[:30], data.labels[:30]
    model = tiny(name, modality, epochs=4)
    checkpoint = tmp_path / "checkpoint"
    resumed_progress = []

    def interrupt_after_half(stage, done, total):
        if stage == "Training" and done > total / 2:
            raise KeyboardInterrupt

    def record_progress(stage, done, total):
        if stage == "Training":
            resumed_progress.append(done / total)

    with use_progress_listener(interrupt_after_half), pytest.raises(KeyboardInterrupt):
        model.fit(*training_data, checkpoint=checkpoint)
    with use_progress_listener(record_progress):
        model.fit(*training_data, checkpoint=checkpoint)
    assert min(resumed_progress) > 0.5
    np.testing.assert_equal(model.get_arrays(), clone(model).fit(*training_data).get_arrays())


@pytest.mark.parametrize(
    ("damage_run", "message"),
    [
        (lambda run: next(run.glob("weights*")).write_bytes(b"x"), "checksum"),
        (lambda run: next(run.glob("weights*")).unlink(), "missing"),
        (lambda run: (run / "model.json").write_text("{"), "damaged"),
        (lambda run: (run / "model.json").write_text('{"format": 99}'), "newer"),
        (lambda run: (run / "model.json").unlink(), "not a finished run"),
    ],
)
def test_load_reports_a_damaged_run_directory(damage_run, message, demo, tmp_path):
    data = demo("faces")
    tiny("svm", "faces").fit(data.samples[:20], data.labels[:20]).save(tmp_path)
    damage_run(tmp_path)
    with pytest.raises(EmospikeError) as error:
        emospike.load(tmp_path)
    # Without the path, which contains this test's name.
    assert message in str(error.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("modality", ["faces", "speech"])
def test_k_means_control_learns_without_labels_or_spikes(modality, demo, tmp_path):
    data = demo(modality)
    model = tiny("stdp", modality).set_params(preset="k-means").fit(data.samples[:100], data.labels[:100])
    assert model.score(data.samples[100:], data.labels[100:]) > 0.5

    unsupervised_model = clone(model).fit(data.samples[:100])
    np.testing.assert_array_equal(unsupervised_model.kernels(), model.kernels())

    cost = model.cost(data.samples[:5])
    assert "spikes" not in cost
    assert cost["macs"] > 0
    assert cost["acs"] == 0
    assert cost["activation_sparsity"] == pytest.approx(1 - model.settings_.active_share, abs=0.15)

    model.save(tmp_path)
    loaded = emospike.load(tmp_path, "cpu")
    np.testing.assert_array_equal(model.class_scores(data.samples[:3]), loaded.class_scores(data.samples[:3]))
