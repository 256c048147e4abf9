"""Audio is read to its end at its timestamps, video is rendered as by a player, and damage is reported."""

import struct
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from emospike.data.samples import compute_sample_digest, decode_sample
from emospike.errors import SampleError
from emospike.io.audio import read_audio
from emospike.io.files import get_file_kind
from emospike.io.video import read_frames
from media import create_portrait, synthesize_voice, write_sound

RATE = 16_000


def test_an_mp3_without_a_length_header_is_read_to_its_end(tmp_path):
    waveform = np.r_[synthesize_voice(), np.zeros(8 * RATE), synthesize_voice()]
    soundfile.write(tmp_path / "a.mp3", waveform, RATE, bitrate_mode="VARIABLE", compression_level=0.5)
    with av.open(tmp_path / "a.mp3") as source, av.open(tmp_path / "b.mp3", "w", options={"write_xing": "0"}) as target:
        stream = target.add_stream_from_template(source.streams.audio[0])
        for packet in (packet for packet in source.demux() if packet.dts is not None):
            packet.stream = stream
            target.mux(packet)
    assert len(read_audio(f"{tmp_path}/b.mp3")) / RATE == pytest.approx(10, abs=0.15)


def test_joined_mp3_files_of_different_formats_are_read_whole(tmp_path):
    soundfile.write(tmp_path / "a.mp3", np.tile(synthesize_voice(), 3), RATE)
    soundfile.write(tmp_path / "b.mp3", np.c_[synthesize_voice(24_000), synthesize_voice(24_000)], 24_000)
    (tmp_path / "c.mp3").write_bytes((tmp_path / "a.mp3").read_bytes() + (tmp_path / "b.mp3").read_bytes())
    assert len(read_audio(f"{tmp_path}/c.mp3")) / RATE == pytest.approx(4, abs=0.3)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5))
def test_gaps_in_timestamps_become_silence(tmp_path, gaps):
    burst = (synthesize_voice()[6000:9200] * 32_000).astype(np.int16)
    starts = 3200 * np.cumsum([0, *np.add(gaps, 1)])
    expected = np.zeros(starts[-1] + len(burst), np.float32)
    with av.open(tmp_path / "a.mka", "w") as container:
        stream = container.add_stream("pcm_s16le", RATE, layout="mono")
        for start in starts.tolist():
            frame = av.AudioFrame.from_ndarray(burst[None], "s16", "mono")
            frame.sample_rate = RATE
            frame.pts = start
            frame.time_base = Fraction(1, RATE)
            container.mux(stream.encode(frame))
            expected[start : start + len(burst)] = burst / 32_768
    np.testing.assert_array_equal(read_audio(f"{tmp_path}/a.mka"), expected)


@pytest.mark.parametrize(
    ("name", "subtype"),
    [("a.wav", name) for name in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
    + [("a.flac", "PCM_16"), ("a.flac", "PCM_24"), ("a.aiff", "PCM_16")],
)
def test_lossless_files_decode_as_libsndfile_reads_them(name, subtype, tmp_path):
    path = tmp_path / name
    soundfile.write(path, synthesize_voice(), RATE, subtype)
    np.testing.assert_array_equal(read_audio(str(path)), soundfile.read(path, dtype="float32")[0])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SampleError, match="truncated"):
        read_audio(str(path))


def test_eight_channels_of_aac_are_mixed(tmp_path):
    with av.open(tmp_path / "a.m4a", "w") as container:
        stream = container.add_stream("aac", RATE, layout="7.1")
        frame = av.AudioFrame.from_ndarray(np.repeat(synthesize_voice(), 8)[None], "flt", "7.1")
        frame.rate = RATE
        container.mux([*stream.encode(frame), *stream.encode()])
    assert np.linalg.norm(read_audio(f"{tmp_path}/a.m4a")) == pytest.approx(np.linalg.norm(synthesize_voice()), rel=0.2)


def write_transformed_video(path, stored_pixels, matrix=(1, 0, 0, 1), pixel_aspect=1):
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "mpeg4", 10, width=stored_pixels.shape[1], height=stored_pixels.shape[0], bit_rate=4_000_000
        )
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(stored_pixels), "gray")
        container.mux([*stream.encode(frame), *stream.encode()])
    a, b, c, d = (round(value * 2**16) for value in matrix)
    content = path.read_bytes()
    offset = content.index(b"tkhd") + 44
    path.write_bytes(content[:offset] + struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 2**30) + content[offset + 36 :])
    return str(path)


UPRIGHT = create_portrait()[:160]
COSINE = np.cos(np.radians(20))
SINE = np.sin(np.radians(20))


@pytest.mark.parametrize(
    ("stored_pixels", "matrix", "pixel_aspect"),
    [
        (UPRIGHT[:, ::-1], (-1, 0, 0, 1), 1),
        (UPRIGHT[::-1], (1, 0, 0, -1), 1),
        (UPRIGHT[::-1, ::-1], (-1, 0, 0, -1), 1),
        (np.rot90(UPRIGHT), (0, 1, -1, 0), 1),
        (np.rot90(UPRIGHT, -1), (0, -1, 1, 0), 1),
        (UPRIGHT.T, (0, 1, 1, 0), 1),
        (UPRIGHT[::-1, ::-1].T, (0, -1, -1, 0), 1),
        (np.asarray(Image.fromarray(UPRIGHT).rotate(20)), (COSINE, SINE, -SINE, COSINE), 1),
        (UPRIGHT[:, ::2], (1, 0, 0, 1), 2),
        (UPRIGHT[:, ::2], (2, 0, 0, 1), 1),
    ],
)
def test_frames_are_rendered_with_their_display_matrix_and_pixel_aspect(stored_pixels, matrix, pixel_aspect, tmp_path):
    path = write_transformed_video(tmp_path / "a.mp4", stored_pixels, matrix, pixel_aspect)
    (frame,) = read_frames(path)
    ((_, eye_frame),) = decode_sample(path, "eyes").frames()
    for pixels in (255 * frame.grey(), eye_frame):
        assert pixels.shape == UPRIGHT.shape
        assert np.abs(pixels - UPRIGHT.astype(float))[40:120, 50:150].mean() < 8


@pytest.mark.parametrize("name", ["a.avif", "a.HEIC"])
def test_avif_and_heic_are_read(name, tmp_path):
    image = Image.fromarray(UPRIGHT).convert("RGB")
    path = tmp_path / name
    writer = image if name == "a.avif" else pillow_heif.from_pillow(image)
    writer.save(path, quality=90)
    assert get_file_kind(str(path)) == "image"
    assert np.abs(255 * decode_sample(str(path), "faces") - UPRIGHT).mean() < 2


def test_an_unknown_codec_is_reported(tmp_path):
    path = tmp_path / "a.wav"
    write_sound(path, synthesize_voice(), RATE)
    path.write_bytes(path.read_bytes()[:20] + b"\x99" + path.read_bytes()[21:])
    with pytest.raises(SampleError, match="codec is unknown"):
        read_audio(str(path))


@pytest.mark.parametrize("suffix", [".m4a", ".wav", ".flac", ".npy", ".npz"])
@settings(max_examples=60)
@given(st.integers(-900, 300), st.binary(min_size=1, max_size=6))
def test_a_damaged_file_raises_nothing_but_a_sample_error(suffix, tmp_path, offset, corrupt_bytes):
    path = tmp_path / f"a{suffix}"
    is_array = suffix.startswith(".np")
    if is_array:
        events = np.rec.fromarrays(np.arange(400).reshape(4, 100), names="t_ms,x,y,p")
        (np.save if suffix == ".npy" else np.savez)(path, events)
    else:
        write_sound(path, synthesize_voice()[:4000], RATE)
    content = bytearray(path.read_bytes())
    offset %= len(content)
    content[offset : offset + len(corrupt_bytes)] = corrupt_bytes
    path.write_bytes(content)
    with suppress(SampleError):
        assert len(compute_sample_digest(decode_sample(str(path), "eyes" if is_array else "speech"))) == 64
