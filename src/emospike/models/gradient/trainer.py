"""The training loop of `seen`, `lif` and `cnn`: a fixed number of epochs, each checkpointed, with no early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from emospike.data.samples import compute_array_digest
from emospike.errors import EmospikeError
from emospike.models.base import TrainingSet
from emospike.models.batches import has_bfloat16
from emospike.models.gradient.checkpoints import load_checkpoint, save_checkpoint
from emospike.models.gradient.distillation import Distillation
from emospike.models.gradient.settings import GradientSettings
from emospike.models.gradient.training_step import TrainingStep
from emospike.models.gradient.view_samplers import ViewSampler
from emospike.models.readouts.weighting import compute_class_weights
from emospike.utils.cache import hash_json
from emospike.utils.progress import report_progress

# The bounds on the epoch count that is derived from `presentations`.
MIN_EPOCHS = 5
MAX_EPOCHS = 120
# The fold whose scores calibrate the probabilities, and the fraction of the epochs for which it is held out.
VALIDATION_FOLD = 0
HOLDOUT_FRACTION = 0.7


@dataclass(frozen=True)
class Trainer:
    """Trains `network` in place on batches from `view_sampler`.

    `module` holds the weights of `network` under the names that a checkpoint uses, and may be the same object.
    `select_loss_logits` maps the network's output to the (views × batch, classes) logits that count in the loss.
    """

    network: torch.nn.Module
    module: torch.nn.Module
    view_sampler: ViewSampler
    select_loss_logits: Callable[[torch.Tensor], torch.Tensor]
    settings: GradientSettings
    seed: int
    model_name: str
    distillation: Distillation | None = None

    def create_step(self, encoded: list[np.ndarray], targets: np.ndarray) -> TrainingStep:
        """Return a training step, with a new optimiser, that draws its batches from `encoded`."""
        device = next(self.module.parameters()).device
        sampler = self.view_sampler.create_sampler(encoded, device)
        class_weights = compute_class_weights(targets, self.settings.balance)
        bfloat16 = self.settings.bfloat16 and has_bfloat16(device)
        return TrainingStep(
            self.network, sampler, self.select_loss_logits, class_weights, self.settings, bfloat16, self.distillation
        )

    @torch.enable_grad()
    def train(
        self, training_set: TrainingSet, clean_count: int, epoch_count: int, validate: Callable[[], np.ndarray] | None
    ) -> np.ndarray | None:
        """Train for `epoch_count` epochs, or resume from the checkpoint, and return the validation scores, if any.

        `training_set` holds encoded samples: `clean_count` originals, and then their noisy copies. With `validate`,
        `VALIDATION_FOLD` is held out for the first epochs, scored by `validate()`, and then trained on too.
        """
        checkpoint = training_set.checkpoint
        holdout_epoch_count = int(HOLDOUT_FRACTION * epoch_count) if validate else 0
        step = self.create_step(training_set.samples, training_set.targets)
        trained_module = torch.nn.ModuleList([self.module, self.distillation]) if self.distillation else self.module
        fit_id = ""
        first_epoch = 0
        validation_scores = None
        if checkpoint:
            fit_id = self._hash_fit(training_set)
            first_epoch, validation_scores = load_checkpoint(checkpoint, fit_id, trained_module, step.optimiser)
        for epoch in range(first_epoch, epoch_count):
            draw_counts = self._count_draws(training_set.folds, clean_count, holds_out=epoch < holdout_epoch_count)
            self._train_epoch(step, training_set, draw_counts, clean_count, epoch, epoch_count)
            if validate and epoch + 1 == holdout_epoch_count:
                with torch.no_grad():
                    validation_scores = validate()
            if checkpoint:
                save_checkpoint(checkpoint, fit_id, epoch + 1, validation_scores, trained_module, step.optimiser)
        return validation_scores

    def _hash_fit(self, training_set: TrainingSet) -> str:
        return hash_json(
            self.settings.model_dump(mode="json"),
            self.seed,
            training_set.targets.tolist(),
            training_set.folds.tolist(),
            None if training_set.vote_fractions is None else compute_array_digest(training_set.vote_fractions),
            [compute_array_digest(sample) for sample in training_set.samples],
        )

    def _count_draws(self, folds: np.ndarray, clean_count: int, holds_out: bool) -> np.ndarray:
        """Return how many times each sample occurs in the pool from which an epoch draws."""
        draw_counts = np.ones(len(folds), int)
        draw_counts[:clean_count] = self.settings.clean_draws
        if holds_out:
            draw_counts[folds == VALIDATION_FOLD] = 0
        return draw_counts

    def _train_epoch(
        self,
        step: TrainingStep,
        training_set: TrainingSet,
        draw_counts: np.ndarray,
        clean_count: int,
        epoch: int,
        epoch_count: int,
    ) -> None:
        self.network.train()
        targets = training_set.targets
        vote_fractions = training_set.vote_fractions
        rng = np.random.default_rng([self.seed, 2, epoch])
        torch.manual_seed(rng.integers(2**62))
        # An epoch is as long as the clean data, and draws from the noisy copies too.
        steps_per_epoch = count_epoch_steps(self.settings, clean_count)
        shuffled_rows = rng.permutation(np.repeat(np.arange(len(targets)), draw_counts))
        batch_rows = np.resize(shuffled_rows, (steps_per_epoch, clean_count // steps_per_epoch))
        total_steps = epoch_count * steps_per_epoch
        for step_number, rows in enumerate(batch_rows, start=epoch * steps_per_epoch + 1):
            learning_rate = compute_learning_rate(self.settings, epoch, step_number / total_steps)
            draws = step.sampler.draw_batch(rows, rng)
            if self.distillation:
                draws["teacher_targets"] = self.distillation.targets[rows]
            batch_fractions = None if vote_fractions is None else vote_fractions[rows]
            loss = step.run(draws, targets[rows], learning_rate, batch_fractions)
            report_progress("Training", step_number, total_steps)
        if not loss.isfinite():
            raise EmospikeError(f"{self.model_name}: training diverged in epoch {epoch + 1}; lower learning_rate")


def count_epochs(settings: GradientSettings, clean_count: int) -> int:
    """Return `settings.epochs` or, if that is None, the epochs that `settings.presentations` allows."""
    if settings.epochs is not None:
        return settings.epochs
    return int(np.clip(round(settings.presentations / clean_count), MIN_EPOCHS, MAX_EPOCHS))


def count_epoch_steps(settings: GradientSettings, clean_count: int) -> int:
    """Return the number of batches in an epoch. All have one size, so that one CUDA graph serves them all."""
    return max(1, round(clean_count / settings.batch_size))


def compute_learning_rate(settings: GradientSettings, epoch: int, progress: float) -> float:
    """Return the rate at `progress`, the fraction of all steps that is done.

    It decays by `settings.rate_decay` each epoch or, if that is None, warms up and then follows half a cosine.
    """
    if settings.rate_decay:
        factor = settings.rate_decay**epoch
    else:
        warm_up = min(1, 20 * progress)
        factor = warm_up * (0.505 + 0.495 * math.cos(math.pi * progress))
    return settings.learning_rate * factor
