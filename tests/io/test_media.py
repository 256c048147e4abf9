"""Audio and images encode the same in every file format, and invalid ones raise errors."""

import av
import numpy as np
import pytest
import scipy.signal
from PIL import Image
from skimage.data import astronaut

import emospike
from emospike import EmospikeError, encoders
from emospike.data.samples import NoisySample, as_samples, decode_sample
from emospike.encoders.front_end import FrontEnd
from emospike.io import audio, images
from emospike.preprocessing.noise.registry import Noise
from media import synthesize_voice, write_sound

SPEECH = FrontEnd.build("speech", {"log-mel": {}})
FACES = FrontEnd.build("faces", {"despeckle": {}, "face-crop": {}})


def compute_correlation(first, second):
    width = min(first.shape[1], second.shape[1])
    return np.corrcoef(first[:, :width].ravel(), second[:, :width].ravel())[0, 1]


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains"),
    [
        ("a.wav", 48_000, "PCM_24", [1, 1]),
        ("a.wav", 44_100, "FLOAT", [1e-4]),
        ("a.wav", 22_050, "PCM_U8", [2]),
        ("a.flac", 96_000, None, [0, 1, 0, 1, 0, 1]),
        ("a.ogg", 32_000, None, [1]),
        ("a.mp3", 44_100, None, [1, 0]),
        ("a.m4a", 48_000, None, [1]),
        ("a.avi", 48_000, None, [1]),
    ],
)
def test_audio_encoding_is_independent_of_the_file_format(name, rate, subtype, gains, tmp_path):
    write_sound(tmp_path / name, np.squeeze(synthesize_voice(rate)[:, None] * np.float32(gains)), rate, subtype)
    path_without_suffix = (tmp_path / name).rename(tmp_path / "no extension")
    assert compute_correlation(*SPEECH.encode([str(path_without_suffix), (synthesize_voice(), 16_000)])) > 0.97


def test_image_decoding_is_independent_of_the_file_format(tmp_path):
    grey = Image.fromarray(astronaut()[40:200, 150:300]).convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=exif, quality=98)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for mode, name in [("P", "palette.tiff"), ("RGBA", "alpha.PNG"), ("L", "a.gif"), ("CMYK", "print.tif")]:
        grey.convert(mode).save(tmp_path / name)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(
            decode_sample(str(path), "faces"), np.asarray(grey) / 255, atol=0.03, err_msg=path.name
        )


def test_the_largest_face_is_taken_and_a_cropped_one_is_kept():
    portrait = astronaut()[:256, 100:356]
    smaller = np.pad(portrait[::2, ::2][:, ::-1], [(0, 128), (0, 0), (0, 0)])
    alone, other, together = FACES.encode([portrait, smaller, np.hstack([smaller, portrait])])
    assert compute_correlation(together, alone) > max(0.75, compute_correlation(together, other))
    np.testing.assert_array_equal(FACES.encode([alone])[0], alone)


def test_invalid_audio_raises_an_error_that_names_the_file(tmp_path, monkeypatch):
    waveforms_by_message = {
        "silent": np.zeros(9000),
        "NaN": np.full(9000, np.nan),
        "the minimum is": synthesize_voice()[:99],
        "truncated": synthesize_voice(),
        "limit": np.tile(synthesize_voice(), 3),
    }
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    for message, waveform in waveforms_by_message.items():
        path = tmp_path / "bad.wav"
        write_sound(path, waveform, 16_000, "FLOAT")
        if message == "truncated":
            path.write_bytes(path.read_bytes()[:20_000])
        with pytest.raises(EmospikeError, match=f"bad.wav: .*{message}"):
            SPEECH.encode([str(path)])


def test_an_invalid_image_raises_an_error_that_names_the_file(tmp_path, monkeypatch):
    path = tmp_path / "bad.jpg"
    Image.fromarray(astronaut()).save(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(EmospikeError, match=r"bad\.jpg: a damaged image"):
        FACES.encode([str(path)])
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(EmospikeError, match="512 × 512 is over the limit"):
        FACES.encode([str(path)])


@pytest.mark.parametrize(("kind", "slope"), [("white", 0), ("pink", -1), ("brown", -2)])
def test_noise_has_its_level_and_colour(kind, slope):
    waveform = np.tile(synthesize_voice(), 4)
    noise = decode_sample(NoisySample((waveform, 16_000), Noise.parse(f"{kind}:10")), "speech") - waveform
    frequencies, power = (values[4:200] for values in scipy.signal.welch(noise, 16_000, nperseg=512))
    assert 10 * np.log10(waveform.var() / noise.var()) == pytest.approx(10, abs=0.01)
    assert np.polyfit(np.log(frequencies), np.log(power), 1)[0] == pytest.approx(slope, abs=0.1)


def test_salt_and_pepper_noise_has_its_level_and_depends_on_the_seed():
    grey = np.full((200, 200), 0.5)
    noisy, same_seed, other = (
        decode_sample(NoisySample(grey, Noise("salt-pepper", 0.2), seed), "faces") for seed in (0, 0, 1)
    )
    assert [np.mean(noisy == level) for level in (0, 1)] == pytest.approx([0.1, 0.1], abs=0.006)
    assert np.array_equal(noisy, same_seed)
    assert not np.array_equal(noisy, other)


def test_gaussian_noise_has_its_level():
    noisy = decode_sample(NoisySample(np.full((200, 200), 0.5), Noise("gaussian", 0.1)), "faces")
    assert noisy.std() == pytest.approx(0.1, abs=0.002)


def test_despeckle_removes_salt_and_pepper_noise():
    noisy = decode_sample(NoisySample(np.full((200, 200), 0.5), Noise("salt-pepper", 0.2), 0), "faces")
    assert np.abs(encoders.create("despeckle")(noisy) - 0.5).mean() < 0.001


@pytest.mark.parametrize("gains", [[1, -1], [-0.9, 1], [1, 1, -1, -1]])
def test_channels_in_opposite_phase_do_not_cancel(gains, tmp_path):
    path = tmp_path / "a.wav"
    write_sound(path, synthesize_voice(48_000)[:, None] * np.float32(gains), 48_000)
    assert compute_correlation(*SPEECH.encode([str(path), (synthesize_voice(), 16_000)])) > 0.999


def test_an_audio_array_is_resampled_from_its_rate():
    waveform = synthesize_voice(44_100)
    samples = as_samples(
        [(waveform, 44_100), (44_100, waveform), np.stack([waveform, waveform]), (synthesize_voice(), 16_000)], 44_100
    )
    *others, expected = SPEECH.encode(samples)
    assert all(other.shape == expected.shape and compute_correlation(other, expected) > 0.999 for other in others)


def test_an_audio_array_needs_a_rate_in_hertz():
    waveform = synthesize_voice(44_100)
    with pytest.raises(EmospikeError, match=r"\(waveform, rate\)"):
        SPEECH.encode([waveform])
    with pytest.raises(EmospikeError, match="hertz"):
        SPEECH.encode([(waveform, 44.1)])


def test_flattened_faces_are_rejected_but_plain_vectors_are_not():
    vectors = np.random.default_rng(0).random((4, 48 * 48))
    with pytest.raises(EmospikeError, match="flattened image"):
        emospike.SVMClassifier().fit(vectors, [0, 1, 0, 1])
    assert FrontEnd.build("arrays", {}).encode(as_samples(vectors))[0].shape == (1, 48 * 48)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_the_bit_depth_of_a_16_bit_png_is_inferred(bits, tmp_path):
    colour = astronaut()[40:200, 150:300]
    expected = decode_sample(colour, "faces")
    Image.fromarray(np.rint(expected * (2**bits - 1)).astype(np.uint16)).save(tmp_path / "grey.png")
    encoder = av.CodecContext.create("png", "w")
    encoder.width = 150
    encoder.height = 160
    encoder.pix_fmt = "rgb48be"
    frame = av.VideoFrame.from_ndarray(np.rint(colour / 255 * (2**bits - 1)).astype(np.uint16), "rgb48be")
    (tmp_path / "colour.png").write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(decode_sample(str(path), "faces"), expected, atol=0.005, err_msg=path.name)


def test_audio_encoding_is_independent_of_block_size(tmp_path, monkeypatch):
    path = tmp_path / "a.wav"
    write_sound(path, np.tile(synthesize_voice(44_100), 3)[:, None] * np.float32([1, 0.5]), 44_100)
    expected = SPEECH.encode_one(str(path))
    monkeypatch.setattr("emospike.io.soundtracks.BLOCK_SAMPLES", 5000)
    monkeypatch.setattr(audio, "BLOCK_WINDOWS", 7)
    np.testing.assert_allclose(SPEECH.encode_one(str(path)), expected, atol=1e-5)
