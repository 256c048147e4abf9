"""Options that several commands share, and the data, models and directories that they describe."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from emospike_cli.configs import apply_config_options, read_config
from emospike_cli.values import parse_assignments

if TYPE_CHECKING:
    from emospike.data.dataset import Dataset
    from emospike.models.base import EmotionClassifier

Decorator = Callable[[Any], Any]
# The key of the command line's arguments in `click.Context.meta`.
ARGUMENTS_KEY = "emospike.arguments"
RUNS_DIRECTORY = Path("runs")


def _combine_decorators(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
device = click.option("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="The device to run on.")
out = click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="The run directory; by default in runs/."
)
force = click.option("--force", is_flag=True, help="Replace an existing run in --out.")
folds = click.option("--folds", metavar="K|loso", help="The number of folds, or loso to leave one subject out.")
noise = click.option(
    "--noise", multiple=True, metavar="KIND:LEVEL[,LEVEL]", help="Also test with noise, as in white:10,0."
)
protocol = click.option(
    "--protocol",
    type=click.Choice(["subjects", "official", "stratified", "random"], case_sensitive=False),
    help="How to split the data. By default no subject is in both the training set and the test set.",
)
modality = click.option(
    "--modality",
    type=click.Choice(["faces", "speech", "eyes", "arrays"]),
    help="The modality of DATA; by default it is inferred from the content.",
)
subjects = click.option(
    "--subjects",
    metavar="REGEX|none",
    help="Extract each sample's subject from its path; none disables subject inference.",
)
model_options = _combine_decorators(
    click.option(
        "--model",
        "models",
        multiple=True,
        metavar="NAME[:PRESET]|FILE.py:NAME",
        help="stdp, seen, lif, svm, cnn, probe, your own classifier, or a variant in --config.",
    ),
    click.option("--preset", help="default, or paper for the published settings."),
    click.option(
        "--config",
        type=click.Path(path_type=Path),
        is_eager=True,
        callback=apply_config_options,
        metavar="FILE|NAME",
        help="A TOML file of settings, variants and options, or one of the papers' studies.",
    ),
    click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a setting."),
    click.option("--from", "start", metavar="RUN", help="Start from a saved model, or pretrained-speech."),
    click.option("--classes", metavar="A,B,C", help="Use only these classes."),
    modality,
    subjects,
    click.option(
        "--seed", type=click.IntRange(0, 2**32 - 1), help="The random seed of splits, noise and training.  [default: 0]"
    ),
    device,
)
execution_options = _combine_decorators(
    click.option("--seeds", default=1, type=click.IntRange(1, 1000), help="Train each model this many times."),
    click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster."),
)
test_options = _combine_decorators(
    noise,
    click.option(
        "--lesion", multiple=True, metavar="PART:FRACTION", help="Also test with neurons:0.2 or synapses:0.2 removed."
    ),
    click.option(
        "--by",
        multiple=True,
        metavar="COLUMN[:RANGES]",
        help="Also score each value of a column, or each range, as in age:19-23,24-28.",
    ),
)


def prepare_study(
    sources: Sequence[str],
    models: Sequence[str],
    preset: str | None,
    config: Path | None,
    assignments: Sequence[str],
    start: str | None,
    classes: str | None,
    modality: str | None,
    subjects: str | None,
    seed: int | None,
    device: str,
    use_grid: bool = True,
    is_pooled: bool = False,
) -> tuple[list["Dataset"], dict[str, "EmotionClassifier"], int]:
    """Return the dataset of each of `sources`, the models and the seed that the values of `model_options` describe.

    If `use_grid`, there is a model for each point of the `config` file's grid. If `is_pooled`, `classes` only resolve
    each source's layout, since one corpus may lack some of them, and the caller selects them from the pooled data.
    """
    from emospike.data.loading import inspect_dataset, load_dataset
    from emospike.utils.devices import resolve_device
    from emospike_cli.model_selection import ModelSelection

    resolve_device(device, samples=0)  # Validates it before the data is loaded, and initializes no GPU for `auto`.
    parameters = {"preset": preset, "seed": seed, "start": start, "device": None if device == "auto" else device}
    flags = parse_assignments(assignments) | {key: value for key, value in parameters.items() if value is not None}
    selection = ModelSelection(read_config(config), models, flags, use_grid)
    modality = modality or selection.get_only_modality()
    class_names = split_list(classes)
    if is_pooled and class_names:
        datasets = [inspect_dataset(source, modality, subjects, class_names).require_samples() for source in sources]
    else:
        datasets = [load_dataset(source, class_names, modality, subjects) for source in sources]
    return datasets, selection.create_configured_models(datasets[0].modality), selection.seed


def load_model(run: Path, device: str, model_names: Sequence[str] = ()) -> "EmotionClassifier":
    """Load the model in the `run` directory onto `device`. `model_names` may hold one FILE.py:NAME with its code."""
    from emospike.configuration.module_loader import EstimatorReference, import_estimators
    from emospike.models import load

    if not model_names:
        return load(run, device)
    reference = EstimatorReference.parse(model_names[0])
    if reference is None or len(model_names) > 1:
        raise click.UsageError("a saved model is used as it is; --model may only name its code, as one FILE.py:NAME")
    return load(run, device, model=import_estimators([reference])[0])


def pop_arguments(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove `names` from `arguments`, and return them with their values."""
    return {name: arguments.pop(name) for name in names}


def split_list(text: str | None) -> list[str] | None:
    """Return the non-empty items of comma-separated `text`, or None if `text` is None."""
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def get_single_model(models: dict[str, "EmotionClassifier"]) -> tuple[str, "EmotionClassifier"]:
    """Return the label and the model in `models`, or raise `UsageError` if there are several."""
    if len(models) > 1:
        raise click.UsageError(f"this command takes one --model, but got {'; '.join(models)}. eval compares several")
    return next(iter(models.items()))


def get_command_line() -> str:
    """Return the current command as a shell command line."""
    return shlex.join(["emospike", *click.get_current_context().meta[ARGUMENTS_KEY]])


def get_default_directory(sources: Sequence[str]) -> Path:
    """Return a run directory named after `sources` and the arguments, so that a rerun finds its finished jobs."""
    from emospike.utils.cache import hash_json

    context = click.get_current_context()
    ignored_parameters = ("as_json", "scheduler", "resume", "force")
    digest = hash_json({key: str(value) for key, value in context.params.items() if key not in ignored_parameters})
    source_names = [Path(source).absolute().stem[:24] for source in sources[:3]]
    return RUNS_DIRECTORY / "-".join([str(context.info_name), *source_names, digest[:6]])


def find_unused_directory(base: Path, resume: bool) -> Path:
    """Return the first of `base`, `base-2`, `base-3`, … that doesn't exist or, if `resume`, the one before it."""
    previous = candidate = base
    suffix = 1
    while candidate.exists():
        suffix += 1
        previous = candidate
        candidate = base.with_name(f"{base.name}-{suffix}")
    return previous if resume else candidate
