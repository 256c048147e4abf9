"""`get_params`, `set_params` and `clone`, and the study context that clones share."""

import pickle

import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import emospike
from emospike.models import MODELS, base, get_model_class
from emospike.models.estimator import UNSET
from tiny import tiny


@pytest.mark.parametrize("name", MODELS)
def test_get_params_lists_every_setting(name):
    model = get_model_class(name)()
    assert isinstance(model, BaseEstimator)
    assert is_classifier(model)
    assert model.get_params().keys() >= {"preset", "seed", "device", "start", *model.settings_class.model_fields}


def test_get_params_lists_each_encoder_setting_once():
    params = emospike.SVMClassifier(encoder="log-mel", **{"log-mel.bands": 48}).get_params()
    assert params["log-mel.bands"] == 48
    assert params["log_mel__floor"] is UNSET
    assert params.keys().isdisjoint({"log_mel__bands", "hog__cell"})


@pytest.mark.parametrize(
    "copy_model",
    [
        clone,
        lambda model: type(model)(**model.get_params()),
        lambda model: type(model)(**pickle.loads(pickle.dumps(model.get_params()))),
        lambda model: model.set_params(**model.get_params()),
    ],
)
def test_a_copy_has_only_the_overrides_of_its_original(copy_model):
    overrides = {"c": 0.5, "sample_rate": None, "hog__cell": 12}
    assert copy_model(emospike.SVMClassifier(**overrides)).get_setting_overrides() == overrides


def test_unset_removes_an_override_in_either_spelling():
    model = emospike.SVMClassifier(c=0.5, **{"hog.cell": 12}).set_params(c=UNSET, hog__cell=UNSET)
    assert model.get_setting_overrides() == {}


def test_the_parameters_of_a_wrapped_estimator_survive_a_round_trip():
    model = emospike.EncodedClassifier(RidgeClassifier(alpha=3), encoder="hog")
    params = model.get_params()
    assert params["estimator__alpha"] == 3
    assert model.set_params(**params).get_setting_overrides() == {"encoder": "hog"}
    assert model.estimator.alpha == 3


def test_repr_shows_only_what_is_set():
    assert repr(emospike.SVMClassifier(c=0.5, seed=1)) == "SVMClassifier(c=0.5, seed=1)"


def test_a_clone_keeps_the_output_container(demo):
    data = demo("faces").select(np.arange(42))
    model = clone(tiny("svm", "faces").set_output(transform="pandas"))
    assert model.fit_transform(data.samples, data.labels).columns[0] == "svm0"


def test_the_html_representation_shows_a_fitted_model(demo):
    data = demo("faces").select(np.arange(42))
    assert "classes_" in tiny("stdp", "faces").fit(data.samples, data.labels)._repr_html_()


@pytest.mark.parametrize(
    "wrap", [lambda model: make_pipeline(model, RidgeClassifier()), lambda model: GridSearchCV(model, {"c": [1]}, cv=2)]
)
def test_a_nested_model_calibrates_on_the_people_of_the_study(wrap, demo, monkeypatch):
    data = demo("faces").select(np.arange(126))
    calibration_people = set()

    def record_people(people, targets, seed):
        calibration_people.update(people)
        return np.full(len(people), -1)

    monkeypatch.setattr(base, "assign_folds", record_people)
    emospike.evaluate(data, wrap(tiny("svm", "faces", calibrate=True)), folds=2)
    assert calibration_people == set(data.table["person"])
