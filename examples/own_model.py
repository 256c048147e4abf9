"""Your own non-spiking classifier, beside `stdp`: emospike eval DATA --model own_model.py:model --model stdp"""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

import emospike
from emospike import EncodedClassifier


class NearestMean(ClassifierMixin, BaseEstimator):
    def __init__(self, norm: float = 2) -> None:
        self.norm = norm  # on the command line: --set norm=1

    def fit(self, X: np.ndarray, y: np.ndarray) -> "NearestMean":
        self.classes_ = np.unique(y)
        self.means_ = [X[y == label].mean(axis=0) for label in self.classes_]
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        distances = [np.linalg.norm(X - mean, self.norm, axis=1) for mean in self.means_]
        return self.classes_[np.argmin(distances, axis=0)]


# X is a row of features a sample: by default HOG for faces and MFCC statistics for speech, or else `encoder="..."`.
model = EncodedClassifier(NearestMean())

if __name__ == "__main__":
    study = emospike.evaluate("demo-faces", [model, "stdp"], folds=2)  # synthetic
    print(study.table[["model", "uar", "war", "n_test"]])
