"""`device="auto"` for the gradient models. The trials run for real, on the CPU."""

import numpy as np
import pytest

from emospike.models.gradient import classifier, device_trials
from tiny import tiny


@pytest.fixture
def workloads(monkeypatch):
    """Simulates a GPU that loses every trial, and lists the workloads that were passed to `choose_device`."""
    recorded_workloads = []

    def run_trial_and_choose_cpu(requested, workload):
        recorded_workloads.append(workload)
        workload.prepare_trial("cpu")(2)
        return "cpu"

    monkeypatch.setattr(classifier, "count_gpus", lambda: 1)
    monkeypatch.setattr(device_trials, "choose_device", run_trial_and_choose_cpu)
    return recorded_workloads


@pytest.mark.parametrize(("name", "modality"), [("lif", "speech"), ("seen", "eyes")])
def test_trials_report_the_full_workload_and_do_not_change_scores(name, modality, demo, workloads):
    samples = demo(modality).samples[:24]
    labels = demo(modality).labels[:24]
    expected = tiny(name, modality, epochs=2, batch_size=8).fit(samples, labels).class_scores(samples[:9])
    assert not workloads
    model = tiny(name, modality, epochs=2, batch_size=8, device="auto").fit(samples, labels)
    model.predict(samples[:1])
    np.testing.assert_array_equal(model.class_scores(samples[:9]), expected)
    assert [(x.name, x.unit_count) for x in workloads] == [(f"Training {name}", 6), (f"Predicting with {name}", 9)]
