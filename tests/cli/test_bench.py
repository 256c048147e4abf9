import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike import EmospikeError
from emospike.data.modalities import FACES
from emospike.utils.devices import count_gpus
from emospike_bench import curves, reporting, stdp_setup, suite
from emospike_bench.runner import CaseRunner
from emospike_bench.timing import Case, Point, Scope
from emospike_bench.workloads import diehl_cook, fused_networks, lif, registry, scripts, seen, stdp


def test_results_come_as_json_csv_and_a_plot(cli):
    found = cli(
        "bench", "--quick", "--device", "cpu", "--workload", "stdp-infer,encode-poisson", "--out", "b", "--json"
    )
    assert [(row["workload"], row["engine"]) for row in found["results"]] == [
        ("stdp-infer", "emospike"),
        ("stdp-infer", "reference"),
        ("encode-poisson", "emospike"),
    ]
    assert all(row["ms_per_sample"] > 0 for row in found["results"]) and "torch" in found["machine"]["versions"]
    assert sorted(path.suffix for path in Path("b").iterdir()) == [".csv", ".json", ".png"]


def test_peers_pass_their_agreement_checks():
    scope = Scope(["cpu"], peers=True, quick=True)
    cases = [
        case
        for case in [*seen.generate_cases(False, scope), *stdp.generate_cases(FACES, True, scope)]
        if case.engine != "brian2"
    ]
    assert {"spikingjelly", "snntorch", "bindsnet"} <= {case.engine for case in cases}
    for case in cases:
        case.prepare()  # raises DisagreementError


@pytest.mark.parametrize("name", registry.FUSED_NETWORKS)
def test_fused_workloads_fire_as_the_stock_ones_do(name):
    fused, stock = fused_networks.generate_cases(name, Scope(["cpu"], peers=False, quick=True))
    assert (fused.engine, stock.engine) == ("emospike", "bindsnet")
    fused.prepare()  # raises DisagreementError


@pytest.mark.parametrize("name", ["digit-loop", "fuse-single-steps"])
def test_script_workloads_agree_with_the_stock_ones_and_fire(name):
    fused, stock, *_ = registry.generate_cases(name, Scope(["cpu"], peers=False, quick=True))
    assert (fused.engine, stock.engine) == ("emospike", "bindsnet")
    assert min(fused.prepare()().values()) > 0


def test_the_users_rule_learns_as_postpre_does():
    spikes = fused_networks.encode_digits()[:60, :1]  # its first call draws from the global generator

    def learn_weights(rule):
        torch.manual_seed(0)
        network = scripts._build_rule_network(rule)
        network.run({"X": spikes.clone()}, 60)
        return network.connections["X", "L0"].w

    expected = learn_weights(scripts.learning.PostPre)
    torch.testing.assert_close(learn_weights(scripts.UserPostPre), expected)
    assert not torch.allclose(learn_weights(scripts.learning.NoOp), expected)


def test_lifs_peers_give_its_logits_and_can_be_trained():
    cases = {case.engine: case for case in lif.generate_cases(True, Scope(["cpu"], peers=True, quick=True))}
    assert list(cases) == ["emospike", "spikingjelly", "snntorch"]
    assert all(case.prepare()() is None for case in cases.values())


def test_a_ratio_is_the_median_and_range_of_its_runs(monkeypatch):
    times = iter([1, 30, 10, 2, 60, 1, 20])  # the peer's faster variant is kept, and timed again
    monkeypatch.setattr("emospike_bench.runner.measure_case", lambda case, quick: {"ms_per_sample": next(times)})
    cases = [("w", Case(engine, "cpu", 1, list, variant=variant)) for engine, variant in (("emospike", ""), "pa", "pb")]
    _, peer = CaseRunner(quick=False).time_cases(cases, 3)
    assert (peer["variant"], peer["times_emospike"], peer["times_range"]) == ("b", 20, [10, 30])


def test_an_engine_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setattr("emospike_bench.peers.stock_bindsnet.EXCITATION", 0.0)
    with pytest.raises(EmospikeError, match="firing rate differs"):
        stdp._prepare_run("bindsnet", stdp_setup.create_setup(FACES, None), "cpu", 1, False)


def test_the_gpu_overtakes_at_the_smallest_size_where_it_is_faster():
    rows = [
        {"workload": "w", "engine": "emospike", "size": f"batch {n}", "samples": n, "cpu_over_gpu": n / 10}
        for n in (256, 1, 16)
    ]
    assert suite.find_gpu_crossovers(rows) == {"w": "batch 16"} and suite.find_gpu_crossovers(rows[1:2]) == {"w": None}


def create_curve_case(engine, batch_size, prepare=lambda: list, **options):
    point = Point("batch", batch_size)
    return "curve", Case(engine, "cpu", batch_size, prepare, str(point), point=point, work=batch_size, **options)


def test_slow_or_large_points_are_skipped_with_a_note(monkeypatch):
    monkeypatch.setattr(
        "emospike_bench.runner.measure_case",
        lambda case, quick: {"ms_per_sample": 1000 if case.engine == "slow" else 1},
    )
    cases = [create_curve_case(engine, batch_size) for batch_size in (1, 4, 64) for engine in ("emospike", "slow")]
    cases.append(create_curve_case("emospike", 256, memory_bytes=2**60))
    runner = CaseRunner(quick=True)
    rows = runner.time_cases(cases, 2)
    assert [row["axis_value"] for row in rows if row["engine"] == "slow"] == [1, 4]
    assert [row["axis_value"] for row in rows if row["engine"] == "emospike"] == [1, 4, 64]
    assert runner.notes[0] == "curve, batch 64, slow, cpu: skipped, since one call would take about 64 s."
    assert "batch 256, emospike, cpu: skipped, since it needs about" in runner.notes[1]


def test_a_failure_keeps_the_other_results_and_fails_the_command(cli, monkeypatch):
    def fuse_unsupported_network():
        network = fused_networks.build_diehl_and_cook(4)
        network.layers["Ae"].forward = lambda x: x.numpy()
        emospike.fuse(network, strict=True)

    cases = [
        create_curve_case("emospike", 1, lambda: 1 / 0),
        create_curve_case("emospike", 2, fuse_unsupported_network),
        create_curve_case("emospike", 4),
    ]
    monkeypatch.setattr(suite, "generate_cases", lambda name, scope: [case for _, case in cases])
    error = cli("bench", "--quick", "--device", "cpu", "--workload", "batch-train", "--out", "b", fails=True)
    saved = json.loads(Path("b/bench.json").read_text())
    assert "batch 1, emospike, cpu: failed: division by zero" in error
    assert "batch 2, emospike, cpu: not timed" in saved["notes"][0]
    assert [row["size"] for row in saved["results"]] == ["batch 4"]


def test_no_case_starts_after_the_timeout(cli):
    output = cli("bench", "--device", "cpu", "--workload", "encode-poisson", "--timeout", "0")
    assert "skipped, since the timeout had passed" in output


def create_ratio_rows(ratios):
    return [{"engine": "emospike", "axis_value": value, "cpu_over_gpu": ratio} for value, ratio in ratios.items()]


@given(st.floats(1.1, 4000), st.floats(0.2, 2))
def test_the_crossover_of_power_laws_is_exact(crossover, exponent):
    rows = create_ratio_rows({size: (size / crossover) ** exponent for size in (1, 16, 256, 4096)})
    assert curves.find_crossover(rows) == pytest.approx(crossover)


@pytest.mark.parametrize(
    ("ratios", "expected"), [({1: 2, 4: 3}, 1), ({1: 2, 4: 0.5}, None), ({1: 2, 4: 0.5, 16: 2}, 8), ({}, None)]
)
def test_the_crossover_is_where_the_gpu_stays_faster(ratios, expected):
    assert curves.find_crossover(create_ratio_rows(ratios)) == pytest.approx(expected)


def test_the_curves_mark_the_crossover(monkeypatch):
    monkeypatch.setattr(
        "emospike_bench.runner.measure_case",
        lambda case, quick: {"ms_per_sample": 1 if case.device == "cpu" else 8 / case.samples},
    )
    cases = [create_curve_case("emospike", batch_size) for batch_size in (1, 4, 16)]
    cases += [(name, replace(case, device="cuda:0")) for name, case in cases]
    rows = CaseRunner(quick=True).time_cases(cases, 1)
    monkeypatch.setattr(curves, "render_figure", lambda figure, kind: figure)
    (axes,) = curves.plot_curves(curves.group_curve_rows(rows), "hardware").axes
    assert [line.get_label() for line in axes.lines] == ["emospike, CPU", "emospike, GPU", "GPU faster from about 8"]
    assert axes.lines[2].get_xdata()[0] == pytest.approx(8)


def test_the_simulation_workloads_run_without_the_media_libraries(tmp_path):
    names = ["batch-infer", "diehl-cook-batch-1"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["av", "aedat", "faery", "brian2"]))
from emospike_cli.main import main
main(["bench", "--quick", "--device", "cpu", "--workload", "{",".join(names)}", "--out", sys.argv[1]])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    saved = json.loads((tmp_path / "bench.json").read_text())
    assert saved["notes"] == []
    assert list(curves.group_curve_rows(saved["results"])) == names
    assert {path.name for path in tmp_path.iterdir()} == set(reporting.OUTPUT_FILES)


@pytest.mark.skipif(not count_gpus(), reason="needs a CUDA GPU")
def test_the_stock_network_learns_on_the_gpu():
    network = diehl_cook.build_network(100, "cuda:0")
    feature = network.connections["X", "Ae"].pipeline[0]
    feature.norm = None
    initial_weights = feature.value.clone()
    network.run({"X": fused_networks.encode_digits()[:, :2].cuda()}, fused_networks.STEPS)
    assert feature.value.is_cuda
    assert not torch.equal(feature.value, initial_weights)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_writes_its_report_even_if_a_test_fails(tmp_path):
    scripts = {
        "python": f'[ "$2" = zipfile ] && exec {sys.executable} "$@"; echo versions',
        "pytest": "echo 1 failed; exit 1",
        "emospike": "echo timings",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    makefile = Path(__file__).parents[2] / "Makefile"
    command = ["make", "-f", makefile, "--assume-old", ".venv/.installed-dev", "test-gpu", f"BIN={tmp_path}"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode != 0
    with zipfile.ZipFile(tmp_path / "gpu-report.zip") as report:
        contents = [report.read(f"gpu-report/{name}") for name in ("environment.txt", "tests.log", "bench.log")]
    assert contents == [b"versions\n", b"1 failed\n", b"timings\n"]
