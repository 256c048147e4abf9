"""Measure how often 95% intervals contain the true score of simulated people: python interval_coverage.py [DRAWS]"""

import sys
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from emospike.evaluation.metrics import compute_intervals

CLASS_PRIORS = np.array([0.4, 0.3, 0.2, 0.1])
CLASS_LOGITS = np.array([0.6, 0.2, -0.2, -0.6])


class Population(NamedTuple):
    """A model of people's predictions.

    The log odds of a correct prediction are `base_logit` plus the class's logit, plus two normal terms with standard
    deviation `effect_std`: one for the person, and one for that person's class. A person's sample count is log-normal,
    with median `median_sample_count` and shape `sample_count_sigma`.
    """

    base_logit: float
    effect_std: float
    median_sample_count: int
    sample_count_sigma: float

    def compute_true_scores(self):
        """Return the population's UAR and WAR."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(40)
        logits = self.base_logit + CLASS_LOGITS[:, None] + 2**0.5 * self.effect_std * nodes
        recalls = expit(logits) @ weights / weights.sum()
        return recalls.mean(), recalls @ CLASS_PRIORS

    def draw_predictions(self, person_count, rng):
        """Return a table of predictions for `person_count` random people."""
        class_count = len(CLASS_PRIORS)
        sample_counts = np.ceil(self.median_sample_count * rng.lognormal(0, self.sample_count_sigma, person_count))
        people = np.repeat(np.arange(person_count), sample_counts.astype(int))
        labels = rng.choice(class_count, len(people), p=CLASS_PRIORS)
        effects = rng.normal(size=(person_count, 1)) + rng.normal(size=(person_count, class_count))
        logits = self.base_logit + CLASS_LOGITS[labels] + self.effect_std * effects[people, labels]
        is_correct = rng.random(len(people)) < expit(logits)
        predicted = np.where(is_correct, labels, -1)
        return pd.DataFrame({"label": labels, "predicted": predicted, "unit": people, "sample": np.arange(len(people))})


def measure_coverage(population, person_count, draw_count):
    """Return the fraction of intervals that contain the true score, and their median width, each for UAR and WAR."""
    rng = np.random.default_rng(person_count)
    intervals = [compute_intervals(population.draw_predictions(person_count, rng)) for _ in range(draw_count)]
    low, high = np.array([[pair["uar_interval"], pair["war_interval"]] for pair in intervals]).T
    true_scores = np.array(population.compute_true_scores())[:, None]
    is_covered = (low <= true_scores) & (true_scores <= high)
    return is_covered.mean(axis=1), np.median(high - low, axis=1)


def print_coverage(populations, unit_count, draw_count):
    measurements = [measure_coverage(population, unit_count, draw_count) for population in populations]
    coverages, widths = np.array(measurements).swapaxes(0, 1)
    print(unit_count, *(f"{100 * value:.1f}" for value in (coverages.min(), coverages.mean(), np.median(widths))))


def main():
    draw_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with_people = [Population(*values) for values in product((0, 2.5), (0.3, 1), (12, 60), (0, 1))]
    without_people = [Population(base_logit, 0, 1, 0) for base_logit in (0, 2.5)]
    print("people or samples, lowest and mean coverage, median width")
    for person_count in (3, 5, 10, 24):
        print_coverage(with_people, person_count, draw_count)
    for sample_count in (30, 300, 3000):
        print_coverage(without_people, sample_count, draw_count)


if __name__ == "__main__":
    main()
