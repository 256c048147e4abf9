"""The ONNX form of `preprocessing.voice_activity`, which explains the rules. Masks replace its loops and branches.

A test compares the two, so a change to one must be made in the other.
"""

import numpy as np

from emospike.exporters.onnx_graph import FLOAT, INT64, Tensor, reflect_indices
from emospike.exporters.onnx_waveforms import compute_power_spectra
from emospike.preprocessing import voice_activity as rules


def crop_speech(wave: Tensor) -> Tensor:
    """Return `wave` from just before its first syllable to just after its last, or all of it if it has no speech."""
    energy, is_speech = _detect_speech(wave)
    speech_mask = is_speech.cast(FLOAT)
    peak_energy = 2.0 * (_remove_transients(energy).extract_windows(7).max(axis=1) * speech_mask).max()
    min_energy = (rules.MIN_RELATIVE_ENERGY * peak_energy).minimum((energy * speech_mask).max())
    is_loud_speech = (is_speech & (energy >= min_energy)).cast(FLOAT)

    # Without speech, these are the first and last frame.
    first = is_loud_speech.argmax()
    last = is_loud_speech.argmax(last=True)
    lead_length = first.minimum(rules.MAX_LEAD_FRAMES)
    tail_length = (energy.get_length() - 1 - last).minimum(rules.MAX_TAIL_FRAMES)
    relative_energy = energy / peak_energy
    first = first - _count_margin_frames(relative_energy.take(first - 1 - lead_length.arange()))
    last = last + _count_margin_frames(relative_energy.take(last + 1 + tail_length.arange()))

    speech = wave.slice(first * rules.HOP_LENGTH, (last + 1) * rules.HOP_LENGTH)
    gains = _compute_limiter_gains(energy.slice(first, last + 1), 2.0 * peak_energy, speech.get_length())
    return speech * is_speech.any().select(gains, 1.0)


def _detect_speech(wave: Tensor) -> tuple[Tensor, Tensor]:
    """Return each frame's energy above the background, and whether it is part of a syllable."""
    bins = rules.SPEECH_BINS
    power = compute_power_spectra(wave, rules.HOP_LENGTH).slice(bins.start, bins.stop, axis=1)
    total_power = power.sum(axis=1)
    magnitude = power.sqrt()
    background = _estimate_background(power, total_power)
    foreground_power = (power - background).maximum(0.0)
    energy = foreground_power.sum(axis=1)

    bin_thresholds = (3e-4 * foreground_power.max(axis=1, keepdims=True)).maximum(background)
    is_broadband = (foreground_power > bin_thresholds).cast(FLOAT).sum(axis=1) >= 10.0
    is_sustained = energy.pad(0, 3).slice(3) > 0.4 * energy
    is_audible = energy > 0.3 * total_power
    is_candidate = is_broadband & is_sustained & is_audible & ~_detect_stationary_frames(magnitude, total_power)
    syllable_mask = _open_mask(is_candidate.cast(FLOAT), rules.MIN_SYLLABLE_FRAMES)
    nearby_energy = (_remove_transients(energy) * syllable_mask).extract_windows(2 * rules.CONTEXT_RADIUS_FRAMES + 1)
    is_syllable = (syllable_mask > 0.0) & (energy > rules.MIN_RELATIVE_ENERGY * nearby_energy.max(axis=1))

    phrase_ids = _label_phrases(is_syllable)
    # (phrases, frames). Row 0 holds the frames that are in no phrase.
    membership = (phrase_ids.max() + 1).arange().unsqueeze(1).apply("Equal", phrase_ids).cast(FLOAT)
    is_harmonic = _compute_harmonicity(magnitude, foreground_power, phrase_ids) > rules.HARMONICITY_THRESHOLD
    is_pitched = (membership * (is_syllable & is_harmonic).cast(FLOAT)).sum(axis=1) > 2.0
    is_varying = _compute_spectral_variation(foreground_power, phrase_ids, membership) > rules.VARIATION_THRESHOLD
    is_long = (membership * is_syllable.cast(FLOAT)).sum(axis=1) >= float(rules.MIN_PHRASE_FRAMES)
    return energy, is_syllable & (is_long & (is_varying | is_pitched)).take(phrase_ids)


def _extract_offset_windows(values: Tensor, offsets: np.ndarray) -> Tensor:
    """Return the (length, offsets, ...) `values` at each index plus each of `offsets`, with zeros outside them."""
    margin = int(np.abs(offsets).max())
    return values.pad(margin, margin).take(values.get_length().arange().unsqueeze(1) + (offsets + margin))


def _open_mask(mask: Tensor, size: int) -> Tensor:
    """Return the binary opening of the float `mask`: its runs of at least `size` ones."""
    run_starts = _extract_offset_windows(mask, np.arange(size)).min(axis=1)
    return _extract_offset_windows(run_starts, -np.arange(size)).max(axis=1)


def _label_phrases(is_syllable: Tensor) -> Tensor:
    """Return the number, from 1, of the phrase that spans each frame, or 0 for a frame between phrases."""
    gaps = np.arange(1, rules.MAX_SYLLABLE_GAP_FRAMES + 1)
    is_start = is_syllable & ~_extract_offset_windows(is_syllable.cast(FLOAT), -gaps).any(axis=1)
    is_end = is_syllable & ~_extract_offset_windows(is_syllable.cast(FLOAT), gaps).any(axis=1)
    started_counts = is_start.cast(INT64).cumsum()
    return (started_counts > is_end.cast(INT64).cumsum(exclusive=True)).select(started_counts, 0)


def _remove_transients(energy: Tensor) -> Tensor:
    return energy.extract_windows(5).min(axis=1).extract_windows(5).max(axis=1)


def _count_margin_frames(relative_energy: Tensor) -> Tensor:
    length = relative_energy.get_length()
    # A loud frame at the end makes the search succeed, and keeps the tensors from being empty.
    padded = relative_energy.pad(0, 1, 3.0)
    is_audible = padded > rules.MIN_RELATIVE_ENERGY
    gaps = np.arange(1, rules.MAX_MARGIN_GAP_FRAMES + 1)
    follows_gap = _extract_offset_windows((~is_audible).cast(FLOAT), -gaps).min(axis=1) > 0.0
    index = ((padded > 2.0) | (is_audible & follows_gap)).cast(FLOAT).argmax()
    return (index < length).select((index - 2).maximum(0), length)


def _compute_limiter_gains(energy: Tensor, max_energy: Tensor, sample_count: Tensor) -> Tensor:
    """Return each sample's gain, interpolated between those of the frames."""
    gains = (max_energy / energy.extract_windows(3).max(axis=1).maximum(max_energy)).sqrt()
    sample_indices = sample_count.arange()
    frame_indices = sample_indices // rules.HOP_LENGTH
    fractions = (sample_indices % rules.HOP_LENGTH).cast(FLOAT) / float(rules.HOP_LENGTH)
    left_gains = gains.take(frame_indices)
    right_gains = gains.take((frame_indices + 1).minimum(gains.get_length() - 1))
    return left_gains + fractions * (right_gains - left_gains)


def _estimate_background(power: Tensor, total_power: Tensor) -> Tensor:
    has_signal = total_power >= 1e-9 * total_power.max()
    smoothed = power.extract_windows(3).mean(axis=1).apply("Compress", has_signal, axis=0)
    background = 4.0 * smoothed.select_rank(smoothed.get_length() // 7) + 1e-12
    quiet_power = smoothed.sum(axis=1).select_rank(smoothed.get_length() // 50)
    return background * (6.0 * quiet_power / background.sum()).minimum(1.0)


def _detect_stationary_frames(magnitude: Tensor, total_power: Tensor) -> Tensor:
    unit_spectra = magnitude / (total_power + 1e-20).sqrt().unsqueeze(1)
    neighbours = _extract_offset_windows(unit_spectra, np.array([-1, 1]))
    cosine_distance = 1.0 - (neighbours.take(0, axis=1) * neighbours.take(1, axis=1)).sum(axis=1)
    nearby_power = total_power.extract_windows(3)
    has_constant_power = nearby_power.max(axis=1) < 1.06 * nearby_power.min(axis=1)
    is_stationary = (cosine_distance < 3e-4) | (has_constant_power & (cosine_distance < 4e-3))
    return is_stationary.extract_windows(3).any(axis=1)


def _compute_spectral_variation(foreground_power: Tensor, phrase_ids: Tensor, membership: Tensor) -> Tensor:
    """Return, for each row of the (phrases, frames) `membership`, how much the spectrum's shape varies."""
    bin_count = rules.SPEECH_BINS.stop - rules.SPEECH_BINS.start
    band_power = foreground_power @ np.add.reduceat(np.eye(bin_count), rules.BAND_EDGES, axis=1)
    # Each frame is averaged with its neighbours, reflected at the ends of its phrase.
    starts = membership.argmax(axis=1).take(phrase_ids).unsqueeze(1)
    lengths = membership.argmax(axis=1, last=True).take(phrase_ids).unsqueeze(1) + 1 - starts
    neighbour_indices = band_power.get_length().arange().unsqueeze(1) + np.arange(-2, 3)
    band_power = band_power.take(starts + reflect_indices(neighbour_indices - starts, lengths)).mean(axis=1)

    mean_power = membership @ band_power / membership.sum(axis=1, keepdims=True)
    band_scales = (mean_power + 1e-4 * mean_power.mean(axis=1, keepdims=True) + 1e-30).sqrt()
    shapes = (band_power / band_scales.take(phrase_ids)).sqrt()
    norm_sums = (membership * shapes.square().sum(axis=1).sqrt()).sum(axis=1)
    return 1.0 - (membership @ shapes).square().sum(axis=1) / norm_sums.square()


def _compute_harmonicity(magnitude: Tensor, foreground_power: Tensor, phrase_ids: Tensor) -> Tensor:
    smoothing, emphasis, combs = rules.create_harmonicity_tables()
    weights = (foreground_power.sqrt() @ smoothing).sqrt() * emphasis
    ripple = (magnitude / (magnitude @ smoothing + 1e-9)).minimum(3.0) - 1.0
    scores = (ripple * weights) @ combs / (weights.sum(axis=1, keepdims=True) + 1e-12)
    centre_scores = scores.slice(1, -1, axis=1)
    adjacent_scores = scores.slice(0, -2, axis=1).maximum(scores.slice(2, axis=1)).maximum(centre_scores)
    # Phrases are never adjacent, so this leaves out the frames before and after each one.
    adjacent_scores = adjacent_scores * (phrase_ids > 0).cast(FLOAT).unsqueeze(1)
    return (_extract_offset_windows(adjacent_scores, np.array([-1, 1])).sum(axis=1) + centre_scores).max(axis=1) / 3.0
