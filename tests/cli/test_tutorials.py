"""The tutorials run as they are written."""

import re
import runpy
import shlex
import shutil
from collections import Counter
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL))


def test_the_bindsnet_tutorial_learns_digits(tmp_path):
    script = tmp_path / "tutorial.py"
    script.write_text(read_code_blocks("tutorial-bindsnet.md", "python"), "utf-8")
    assert runpy.run_path(str(script))["accuracy"] > 0.6


def test_the_recordings_tutorial_ends_in_tables_and_a_label(cli, demo):
    dataset, take_counts = demo("speech"), Counter()
    subjects = sorted(set(dataset.subjects))[:4]
    for path, subject, label in zip(dataset.samples, dataset.subjects, dataset.labels, strict=True):
        take_counts[subject, label] += 1
        if subject in subjects and label in ("anger", "sadness") and take_counts[subject, label] <= 3:
            directory = Path("recordings", f"P{subjects.index(subject) + 1:02}", label)
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory / f"take{take_counts[subject, label]}.wav")
    commands = read_code_blocks("tutorial-recordings.md", "sh").splitlines()
    outputs = [cli(*shlex.split(command)[1:]) for command in commands]
    assert "anger" in outputs[-1]
    assert Path("runs/study/report/report.html").is_file()
    assert any(
        "UAR" in table.read_text("utf-8") for table in Path("runs/study/report/report-files").glob("table-*.tex")
    )
