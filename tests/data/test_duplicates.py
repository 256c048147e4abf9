import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.data import coffee

import emospike
from emospike.data.duplicates import find_candidate_pairs, find_copy_groups, match_hashes
from emospike.data.loading import create_dataset
from emospike.data.modalities import FACES
from emospike.data.perceptual_hashes import HASH_LENGTH, mirror_hashes
from emospike.data.samples import decode_sample
from emospike.evaluation import leakage
from emospike.serialization.training_record import TrainingRecord
from media import create_portrait, create_scene, write_sound


@pytest.mark.parametrize("modality", ["faces", "speech", "eyes"])
def test_a_persons_takes_and_expressions_are_not_copies(demo, modality):
    data = demo(modality)
    assert len(set(find_copy_groups(data))) == len(data)


def detect_copies(data, row, copies):
    """Return whether each of `copies` is detected as a copy of `data.samples[row]`, and of no other sample."""
    groups = find_copy_groups(create_dataset([*data.samples, *copies], data.modality))
    return [np.flatnonzero(groups[: len(data)] == group).tolist() == [row] for group in groups[len(data) :]]


@pytest.mark.parametrize("row", [0, 77, 140])
def test_audio_copies_are_detected_at_another_gain_rate_or_codec(demo, row, tmp_path):
    waveform = decode_sample(demo("speech").samples[row], "speech")
    for name, rate in [("a.wav", 8000), ("b.mp3", 44_100), ("c.m4a", 48_000), ("d.ogg", 22_050)]:
        write_sound(tmp_path / name, np.pad(soxr.resample(-0.4 * waveform, 16_000, rate), (999, 0)), rate)
    assert all(detect_copies(demo("speech"), row, list(tmp_path.iterdir())))


@pytest.mark.parametrize("row", [0, 77, 300])
def test_image_copies_are_detected_at_another_size_or_codec_and_mirrored(demo, row, tmp_path):
    image = Image.open(demo("faces").samples[row])
    image.save(tmp_path / "a.jpg")
    image.resize((200, 180)).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "b.webp")
    image.point(lambda level: level * 0.6 + 20).resize((40, 40)).save(tmp_path / "c.png")
    assert all(detect_copies(demo("faces"), row, list(tmp_path.iterdir())))


def test_event_copies_are_detected_at_another_start_time_and_size(demo):
    arrays = dict(np.load(demo("eyes").samples[5]))
    shifted_events = np.rec.fromarrays(
        [arrays["t"] + 10**6, arrays["x"] * 2, arrays["y"] * 2, arrays["p"]], names="t,x,y,p"
    )
    assert all(detect_copies(demo("eyes"), 5, [shifted_events]))


def test_video_copies_are_detected_when_mirrored_and_dimmed(demo):
    video = np.load(demo("eyes").samples[5])["frames"]
    other_videos = [video[:, :, ::-1] // 2, np.load(demo("eyes").samples[4])["frames"]]
    groups = find_copy_groups(create_dataset([video, *other_videos], "eyes"))
    assert (groups[1:] == groups[0]).tolist() == [True, False]


def test_videos_with_the_same_first_frames_are_not_copies():
    prefix, *suffixes = np.random.default_rng(0).integers(0, 255, (3, 40, 16, 16), np.uint8)
    assert len(set(find_copy_groups(create_dataset([np.r_[prefix, suffix] for suffix in suffixes], "eyes")))) == 2


def test_a_shared_cue_causes_no_false_or_missed_copies(demo):
    cue = np.pad(np.sin(2 * np.pi * np.arange(4800) / 16), (0, 1600))
    waveforms = [np.r_[cue, 0.03 * decode_sample(sample, "speech")] for sample in demo("speech").samples[:24]]
    copies = [(soxr.resample(waveforms[3], 16_000, 8000), 8000), (0.4 * waveforms[5], 16_000)]
    data = create_dataset([*((waveform, 16_000) for waveform in waveforms), *copies], "speech")
    assert len(find_candidate_pairs(data.perceptual_hashes, data.modality).pairs) > 24
    groups = find_copy_groups(data)
    assert len(set(groups)) == 24
    assert groups[24:].tolist() == groups[[3, 5]].tolist()
    record = TrainingRecord.from_dataset(data.select(np.arange(12)))
    is_copy = leakage.find_overlap(leakage.add_group_columns(data.select(np.r_[12:24, 25])), record).copies
    assert is_copy.tolist() == [False] * 12 + [True]


def test_a_shared_background_causes_no_false_or_missed_copies():
    background = np.asarray(Image.fromarray(coffee()).convert("L"))
    images = [
        create_scene((background, 0, 0), (create_portrait(90, tilt), 40, 40), shape=background.shape)
        for tilt in (-9, 0, 9)
    ]
    data = create_dataset([*images, images[0][:, ::-1] // 2], "faces")
    assert len(find_candidate_pairs(data.perceptual_hashes, data.modality).pairs) == 6
    groups = find_copy_groups(data)
    assert len(set(groups)) == 3
    assert groups[3] == groups[0]


@given(st.integers(0, 1000))
def test_match_hashes_finds_exactly_the_close_hashes(seed):
    rng = np.random.default_rng(seed)
    hashes = rng.normal(0, 40, (1000, HASH_LENGTH)).clip(-110, 110)
    perturbed = (hashes[:50] + rng.normal(0, 4, (50, HASH_LENGTH))).round().astype(np.int8)
    recorded_hashes = np.r_[perturbed[:25], mirror_hashes(perturbed[25:])]
    is_copy = match_hashes(hashes.round().astype(np.int8), np.arange(1000), recorded_hashes, FACES)
    assert np.flatnonzero(is_copy).tolist() == list(range(50))


def test_plain_arrays_are_copies_only_if_equal():
    first = np.random.default_rng(0).random((9, 9))
    assert len(set(find_copy_groups(create_dataset([first, first.copy(), first / 2], "arrays")))) == 2


def test_inspect_lists_near_copies(demo, cli, tmp_path):
    for name, row, size in [("sad/a.png", 0, 48), ("happy/b.jpg", 0, 60), ("happy/c.png", 9, 48)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(demo("faces").samples[row]).resize((size, size)).save(tmp_path / name)
    assert "happy/b.jpg, sad/a.png" in cli("data", "inspect", ".")
    assert (
        emospike.load_dataset(".").select(np.array([2])).perceptual_hashes.tolist()
        == demo("faces").perceptual_hashes[:1].tolist()
    )
