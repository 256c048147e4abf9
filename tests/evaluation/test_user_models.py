import json
import logging
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.ensemble import ExtraTreesClassifier, StackingClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import emospike
from emospike import EmospikeError
from emospike.models.sklearn_adapter import EncodedClassifier
from tiny import tiny

MODEL_SOURCE = """
import numpy as np
from sklearn.linear_model import LogisticRegression

import emospike

class Rotating(emospike.SVMClassifier):
    def __init__(self, steps=1):
        super().__init__(hog__cell=12)
        self.steps = steps

    def fit(self, X, y):
        self.order_ = np.roll(np.arange(len(set(y))), self.steps)
        return super().fit(X, y)

    def class_scores(self, X):
        return super().class_scores(X)[:, self.order_]

class Unsavable(emospike.SVMClassifier):
    def fit(self, X, y):
        self.helper_ = LogisticRegression()
        return super().fit(X, y)

def Linear():
    return LogisticRegression()

model = emospike.SVMClassifier(c=0.01, seed=7)
"""
TWO_CLASSES = ["--classes", "angry,happy"]


@pytest.fixture
def faces(demo):
    return demo("faces").select(np.arange(126))


@pytest.fixture
def model_file(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("Custom.py").write_text(MODEL_SOURCE)


def read_pixels(paths):
    return np.array([np.ravel(Image.open(path).convert("L").resize((12, 12))) for path in paths]) / 255


def test_overridden_fit_and_predict_are_used(faces):
    class Relabelling(emospike.SVMClassifier):
        def fit(self, samples, labels):
            return super().fit(samples, np.where(labels < "h", "fear", "anger"))

    class RequiringModality(emospike.SVMClassifier):
        def fit(self, X, y, *, modality):
            self.label_ = str(modality)

        def predict(self, rows, unused=None):
            return [self.label_] * len(rows)

    study = emospike.evaluate(faces, [Relabelling(), RequiringModality(), "svm"], folds=2)
    labels_by_model = study.predictions.groupby("model").predicted.agg(set)
    assert labels_by_model.to_dict() == {
        "Relabelling": {"anger", "fear"},
        "RequiringModality": {"faces"},
        "svm": set(faces.classes),
    }
    assert [cost["model"] for cost in study.costs] == ["svm"]


def test_a_subclass_that_drops_the_keyword_still_gets_the_dataset_modality(faces):
    class ModalityEcho(emospike.SVMClassifier):
        def fit(self, X, y):
            return super().fit(list(X), y)

        def predict(self, X):
            return [self.modality_] * len(X)

    data = emospike.Dataset(**vars(faces) | {"modality": "arrays"})
    assert set(emospike.evaluate(data, ModalityEcho(), folds=2).predictions.predicted) == {"arrays"}


def test_a_pipeline_on_paths_matches_scikit_learn(faces):
    model = make_pipeline(FunctionTransformer(read_pixels), RidgeClassifier())
    actual = emospike.evaluate(faces, {"custom": model}, folds="loso").predictions.set_index("path").predicted
    expected = cross_val_predict(model, faces.samples, faces.labels, groups=faces.subjects, cv=LeaveOneGroupOut())
    assert actual[faces.samples].tolist() == expected.tolist()
    with pytest.raises(EmospikeError, match="no noise can be added"):
        emospike.evaluate(faces, model, noise="gaussian:0.1")


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        EncodedClassifier(RidgeClassifier(), encoder="face-crop", face_crop__size=16),
        GridSearchCV(tiny("svm", "faces"), {"c": [0.3]}, cv=2),
        make_pipeline(tiny("svm", "faces"), RidgeClassifier()),
    ],
)
def test_noise_reaches_a_classifier_behind_stock_encoders(model, faces):
    clean, noisy = emospike.evaluate(faces, model, folds=2, noise="salt-pepper:0.95").table.uar
    assert clean > 0.4
    assert noisy < 0.3


@pytest.mark.parametrize("modality", ["speech", "eyes"])
def test_clips_of_any_length_get_default_features(modality, demo):
    data = demo(modality)
    data = data.select(np.flatnonzero(np.isin(data.subjects, np.unique(data.subjects)[:4])))
    (row,) = emospike.evaluate(data, make_pipeline(StandardScaler(), RidgeClassifier()), folds=2).results
    assert row["n_test"] == len(data)
    assert row["uar"] > 1.3 / len(data.classes)


class RandomClassifier:
    def __init__(self):
        self.seed = None

    def fit(self, X, y):
        self.classes = np.unique(y)

    def predict(self, X):
        return np.random.default_rng(self.seed).choice(self.classes, len(X))


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), ExtraTreesClassifier(2)),
        StackingClassifier([("trees", ExtraTreesClassifier(2, random_state=5))], cv=2),
        EncodedClassifier(Pipeline([("encoder", StandardScaler()), ("trees", ExtraTreesClassifier(2))]), encoder="hog"),
        RandomClassifier(),
    ],
)
def test_seeds_vary_a_third_party_classifier_reproducibly(model, faces):
    first, second = (emospike.evaluate(faces, model, folds=2, seeds=3).predictions for _ in range(2))
    assert first.equals(second)
    assert first.groupby("seed").predicted.agg(tuple).nunique() == 3


def test_a_sweep_varies_estimator_parameters_and_encoder_settings(faces):
    study = emospike.sweep(faces, {"n_neighbors": [42, 1], "hog.cell": [12]}, KNeighborsClassifier())
    assert study.grid[0]["uar"] == pytest.approx(1 / 7)
    assert study.grid[1]["chosen"]
    assert study.models["KNeighborsClassifier"]["encoders"]["hog"]["cell"] == 12


def test_jobs_with_user_code_are_never_cached(cli, model_file):
    eval_command = [
        "eval",
        "demo-faces",
        *TWO_CLASSES,
        "--folds",
        2,
        "--model",
        "Custom.py:Rotating",
        "--out",
        "run",
        "--json",
    ]
    sweep_command = [
        "sweep",
        "demo-faces",
        *TWO_CLASSES,
        "--model",
        "Custom.py:Rotating",
        "--grid",
        "c=1",
        "--out",
        "sweep",
        "--json",
    ]
    uar_before = cli(*eval_command)["results"][0]["uar"]
    cli(*sweep_command)
    Path("Custom.py").write_text(MODEL_SOURCE.replace("steps=1", "steps=0"))
    assert cli(*eval_command)["results"][0]["uar"] == pytest.approx(1 - uar_before)
    assert uar_before < 0.2
    assert "may have changed" in cli(*sweep_command, fails=True)


def test_a_file_gives_an_instance_a_class_or_a_factory_with_its_settings(cli, model_file):
    Path("project").mkdir()
    Path("Custom.py").rename("project/Custom.py")
    Path("project/all.toml").write_text('model = ["Custom.py", "Custom.py:Rotating,Custom.py:Linear"]\n[linear]\nC = 3')
    flags = ["--config", "project/all.toml", "--set", "steps=2", "--set", "max_iter=77", "--folds", 2, "--json"]
    instance, rotating, linear = cli("eval", "demo-faces", *TWO_CLASSES, *flags)["models"].values()
    assert (instance["seed"], instance["settings"]["c"], rotating["own_code"]["parameters"]) == (7, 0.01, {"steps": 2})
    assert linear["own_code"]["parameters"].items() >= {"C": 3, "max_iter": 77}.items()


def test_a_saved_subclass_loads_only_with_its_code(cli, model_file, demo, caplog):
    model_flags = ["--model", "Custom.py:Rotating"]
    face = demo("faces").samples[0]
    (trained,) = cli("train", *model_flags, "--set", "steps=3", "--out", "run", "--json")["results"]
    (evaluated,) = cli("eval", "demo-faces", "--run", "run", *model_flags, "--json")["results"]
    assert evaluated["confusion"] == trained["confusion"]
    assert evaluated["model"] == "Rotating"
    stock = tiny("svm", "faces").fit(demo("faces").samples, demo("faces").labels)
    label = cli("predict", "run", face, *model_flags, "--json")["predictions"][0]["label"]
    assert label == np.roll(stock.classes_, -3)[stock.class_scores([face]).argmax()]
    assert "but the model given is" in cli("predict", "run", face, "--model", "Custom.py", fails=True)
    assert not caplog.records
    Path("Custom.py").write_text(MODEL_SOURCE.replace("[:, self.order_]", "[:, self.order_] + 0"))
    cli("predict", "run", face, *model_flags)
    assert "has been edited" in caplog.text
    Path("Custom.py").rename("other.py")
    assert "from Custom.py" in cli("predict", "run", face, "--model", "other.py:Rotating", fails=True)

    Path("Custom.py").write_text("open('imported', 'w')")
    description = json.loads(Path("run/model.json").read_text())
    assert description["own_code"]["names"] == {"class": "Rotating"}
    assert "--model FILE.py:NAME" in cli("predict", "run", face, fails=True)
    assert "--model FILE.py:NAME" in cli("eval", "demo-faces", "--run", "run", fails=True)
    assert "never runs" in Path(cli("report", "run").strip()).read_text()
    assert not Path("imported").exists()


def test_a_parameter_that_holds_code_marks_the_saved_model(faces, tmp_path, monkeypatch):
    def build_network():
        pass

    monkeypatch.setattr(emospike.SVMClassifier, "user_code_params", ("network",))
    model = tiny("svm", "faces", network=build_network).fit(faces.samples, faces.labels)
    model.save(tmp_path)
    for mismatched in (
        None,
        emospike.SVMClassifier(),
        emospike.SVMClassifier(network=read_pixels),
        LogisticRegression(),
    ):
        with pytest.raises(EmospikeError, match="the network `build_network`"):
            emospike.load(tmp_path, model=mismatched)
    template = emospike.SVMClassifier(network=build_network)
    loaded = emospike.load(tmp_path, model=template)
    np.testing.assert_array_equal(loaded.class_scores(faces.samples), model.class_scores(faces.samples))
    assert loaded.network is build_network
    assert not hasattr(template, "classes_")
    assert emospike.evaluate(faces, [template, "svm"], folds=2).table.model.tolist() == ["svm+build_network", "svm"]


def test_train_warns_before_fitting_that_it_cannot_save_a_third_party_classifier(
    cli, model_file, caplog, monkeypatch, demo
):
    cli("train", *TWO_CLASSES, "--model", "svm", "--out", "run")
    logs_at_fit = []
    original_fit = LogisticRegression.fit

    def record_log_and_fit(*arguments):
        logs_at_fit.append(caplog.text)
        return original_fit(*arguments)

    monkeypatch.setattr(LogisticRegression, "fit", record_log_and_fit)
    with caplog.at_level(logging.WARNING):
        output = cli("train", *TWO_CLASSES, "--model", "Custom.py:Linear", "--out", "run", "--force", "--json")
    assert "can't be saved" in logs_at_fit[0]
    assert output["results"][0]["uar"] > 0.8
    assert "scores but no model" in cli("predict", "run", demo("faces").samples[0], fails=True)
    assert not list(Path("run").rglob("*.safetensors"))


def test_train_notes_an_attribute_that_cannot_be_saved(cli, model_file):
    assert "`helper_` is neither" in " ".join(
        cli("train", *TWO_CLASSES, "--model", "Custom.py:Unsavable", "--json")["notes"]
    )


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("modle = 1", "", "defines no 'model'"),
        ("model = 3", "", "3 is not a classifier"),
        ("\nimport nowhere", "", "No module named 'nowhere', at bad.py line 2"),
        ("def model(:", "", "SyntaxError"),
        ("def model(size): pass", "", "missing 1 required"),
        ("from sklearn.svm import SVC as model", "--set kernal=rbf", "did you mean 'kernel'"),
        ("from sklearn.svm import SVC as model", "--set c=-1", "'C' parameter"),
        ("from sklearn.svm import SVC as model", "--preset paper", "no preset 'paper'"),
        ("from sklearn.svm import SVC\nclass model(SVC): pass", "", "--set encoder=NAME"),
        ("class model:\n def fit(s, X, y): pass\n def predict(s, X): return [1]", "", "not a label for each"),
    ],
)
def test_an_error_in_a_model_file_gives_one_message(source, flags, message, cli, model_file):
    Path("bad.py").write_text(source)
    assert message in cli("eval", "demo-faces", *TWO_CLASSES, "--model", "bad.py", *flags.split(), fails=True)
