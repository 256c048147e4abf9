"""Generate audio, images and video for tests."""

import zlib

import av
import numpy as np
import soundfile
from PIL import Image
from skimage.data import astronaut

SAMPLE_RATE = 16_000


def synthesize_voice(rate=SAMPLE_RATE, pitch=150.0):
    """Return one second of a harmonic tone that rises from `pitch` hertz, sampled at `rate`."""
    time = np.arange(rate) / rate
    harmonics = sum(np.sin(2 * np.pi * order * pitch * (time + 0.1 * time**2)) / order for order in range(1, 20))
    return (0.2 * harmonics * np.sin(np.pi * time) ** 4).astype(np.float32)


def write_sample_file(path, text=None):
    """Write `text` to `path`, or else an image or audio, by its suffix. The path seeds the generated content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if text is not None:
        path.write_bytes(text.encode())
        return path
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    suffix = path.suffix.lower()
    if suffix in (".png", ".jpg", ".tiff"):
        image = Image.fromarray(rng.integers(10, 245, (48, 48), np.uint8))
        image.convert("P" if suffix == ".tiff" else "L").save(path)
    else:
        waveform = synthesize_voice(pitch=rng.uniform(100, 200))
        envelope = np.interp(range(SAMPLE_RATE), range(0, SAMPLE_RATE + 1, 800), rng.random(21)).astype(np.float32)
        write_sound(path, waveform * envelope, SAMPLE_RATE)
    return path


def write_sound(path, waveform, rate, subtype=None):
    """Write `waveform` in the format of the suffix of `path`. `subtype` is libsndfile's sample format."""
    if path.suffix not in (".m4a", ".avi"):
        soundfile.write(path, waveform, rate, subtype)
        return
    with av.open(path, "w") as container:
        stream = container.add_stream("aac" if path.suffix == ".m4a" else "pcm_s16le", rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
        frame.rate = rate
        container.mux([*stream.encode(frame), *stream.encode()])


def write_video(path, seed):
    """Write eight frames of 32 × 32 random pixels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 30, width=32, height=32)
        for image in np.random.default_rng(seed).integers(0, 255, (8, 32, 32), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        container.mux(stream.encode())


def create_portrait(size=200, tilt=0, light=None):
    """Return a greyscale photograph of `size` × `size` pixels, with a centred face about half as wide.

    `tilt` is in clockwise degrees, and `light` multiplies the brightness of the left half.
    """
    image = Image.fromarray(astronaut()[20:220, 124:324]).convert("L").resize((size, size))
    pixels = np.asarray(image.rotate(-tilt, Image.Resampling.BILINEAR, fillcolor=160))
    if light is None:
        return pixels
    gains = np.interp(range(size), [0.45 * size, 0.55 * size], [light, 1])
    return (pixels * gains).astype(np.uint8)


def create_scene(*placements, shape=(240, 400)):
    """Return a uniform background of `shape`, with each (image, left, top) of `placements` pasted on it."""
    canvas = np.full(shape, 150, np.uint8)
    for image, left, top in placements:
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas


def write_lossless_video(path, frames, rate=10, wave=None):
    """Write the greyscale `frames` losslessly at `rate` frames a second, with the optional 16 kHz audio `wave`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width = frames[0].shape
    with av.open(path, "w") as container:
        video_stream = container.add_stream("ffv1", rate, width=width, height=height, pix_fmt="gray")
        audio_stream = None if wave is None else container.add_stream("pcm_s16le", SAMPLE_RATE, layout="mono")
        for index, image in enumerate(frames):
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
            if audio_stream is None:
                continue
            start = index * SAMPLE_RATE // rate
            samples = wave[start : (index + 1) * SAMPLE_RATE // rate]
            if len(samples):
                audio_frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
                audio_frame.rate = SAMPLE_RATE
                audio_frame.pts = start
                container.mux(audio_stream.encode(audio_frame))
        container.mux(video_stream.encode())
    return str(path)
