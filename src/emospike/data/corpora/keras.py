"""Plain arrays in one `.npz`, under Keras's names: `x_train`, `y_train`, `x_test` and `y_test`."""

from collections.abc import Iterator

from emospike.data.corpora.rows import Row
from emospike.data.labels import SPLITS
from emospike.errors import EmospikeError
from emospike.io.files import read_numpy

NAME = "Keras arrays"


def scan(path: str) -> Iterator[Row]:
    """Yield a row for each sample in the `x_<split>` arrays of the file at `path`, or nothing if it has none."""
    arrays = read_numpy(path)
    if not isinstance(arrays, dict):
        return
    for split in SPLITS:
        if f"x_{split}" not in arrays:
            continue
        samples = arrays[f"x_{split}"]
        labels = arrays.get(f"y_{split}")
        if labels is None or not samples.ndim or labels.shape not in ((len(samples),), (len(samples), 1)):
            raise EmospikeError(f"{path}: y_{split} must hold one label for each sample of x_{split}")
        if samples.shape[3:] == (1,):  # a single colour channel
            samples = samples[..., 0]
        digit_count = len(str(len(samples)))
        for index, (sample, label) in enumerate(zip(samples, labels.ravel().astype(str).tolist(), strict=True)):
            yield {"path": f"{path}:{split}:{index:0{digit_count}}", "sample": sample, "label": label, "split": split}
