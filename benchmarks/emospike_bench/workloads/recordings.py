"""The default models' timelines from files, with decoding, and their predictions for a pipe fed at real speed."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import numpy as np
import soundfile
from PIL import Image

import emospike
from emospike.data.modalities import FACES, SPEECH, Modality
from emospike.data.samples import decode_sample
from emospike.errors import EmospikeError
from emospike.inference.files import predict_files
from emospike.inference.live import predict_live
from emospike.io.audio import SAMPLE_RATE
from emospike_bench.inputs import find_corpus
from emospike_bench.timing import Case, Run, Scope

FRAME_RATE = 30
# Seconds. Both files are longer than a clip, so that they are read only once.
VIDEO_SECONDS, AUDIO_SECONDS, LIVE_SECONDS = 12, 120, 5


def generate_timeline_cases(modality: Modality, scope: Scope) -> Iterator[Case]:
    """A sample is a frame of video, or a second of sound."""
    samples, size, rate_key = {
        FACES: (VIDEO_SECONDS * FRAME_RATE, "720p frames", "frames_per_second"),
        SPEECH: (AUDIO_SECONDS, "seconds of speech", "times_real_time"),
    }[modality]

    def prepare() -> Run:
        model, directory = _fit_model(modality, scope.corpora), TemporaryDirectory()
        seconds = VIDEO_SECONDS if modality == FACES else AUDIO_SECONDS
        name = _write_recording(modality, scope, Path(directory.name), seconds).name

        def run() -> dict[str, float]:
            start = time.perf_counter()
            (entry,), _ = predict_files(model, [str(Path(directory.name, name))])
            _require_labels(entry["timeline"])
            return {rate_key: samples / (time.perf_counter() - start)}

        return run

    yield Case("emospike", "cpu", samples, prepare, size)


def generate_live_cases(modality: Modality, scope: Scope) -> Iterator[Case]:
    """A sample is a window, and its time is the median wait from the window's end to its prediction."""

    def prepare() -> Run:
        model, directory = _fit_model(modality, scope.corpora), TemporaryDirectory()
        name = _write_recording(modality, scope, Path(directory.name), LIVE_SECONDS).name

        def run() -> dict[str, float]:
            rows = measure_live_rows(partial(predict_live, model), Path(directory.name, name))
            _require_labels(rows)
            waits = [row["wait"] for row in rows[1:]]  # the first includes starting up
            return {"seconds": float(np.median(waits)), "longest_wait_ms": 1000 * max(waits)}

        return run

    yield Case("emospike", "cpu", 1, prepare, "720p windows" if modality == FACES else "windows of speech")


def measure_live_rows(predict: Callable[[list[int]], Iterator[dict[str, Any]]], path: Path) -> list[dict[str, Any]]:
    """Play a file into a pipe at real speed. Each row's `wait` is the seconds from its window's end until it came."""
    read_descriptor, write_descriptor = os.pipe()
    start_time = time.perf_counter()

    def write_packets() -> None:
        options = {"flush_packets": "1"}
        with (
            av.open(path) as source,
            os.fdopen(write_descriptor, "wb", 0) as pipe,
            av.open(pipe, "w", "nut", options) as sink,
        ):
            output_streams = [sink.add_stream_from_template(stream) for stream in source.streams]
            for packet in source.demux():
                if packet.pts is not None:
                    end_seconds = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    time.sleep(max(0, start_time + end_seconds - time.perf_counter()))
                    packet.stream = output_streams[packet.stream_index]
                    sink.mux(packet)

    threading.Thread(target=write_packets, daemon=True).start()
    try:
        return [row | {"wait": time.perf_counter() - start_time - row["end"]} for row in predict([read_descriptor])]
    finally:
        os.close(read_descriptor)


def _require_labels(rows: list[dict[str, Any]]) -> None:
    if sum(row["label"] is not None for row in rows) <= len(rows) / 3:
        raise EmospikeError("the face or the speech was not found, so timing this would mean nothing")


def _load_corpus(modality: Modality, corpora: tuple[str, ...]) -> Any:
    return emospike.load_dataset(find_corpus(modality, corpora) or f"demo-{modality}")


@cache
def _fit_model(modality: Modality, corpora: tuple[str, ...]) -> Any:
    data = _load_corpus(modality, corpora)
    return emospike.STDPClassifier(device="cpu").fit(data.samples, data.labels)


def _write_recording(modality: Modality, scope: Scope, directory: Path, seconds: int) -> Path:
    if modality == FACES:
        return _write_video(directory / "face.mp4", seconds)
    waves, count = [], 0
    for sample in np.resize(_load_corpus(modality, scope.corpora).samples[::7], 10 * seconds):
        waves.append(np.pad(decode_sample(sample, SPEECH), (0, SAMPLE_RATE)))
        if (count := count + len(waves[-1])) >= seconds * SAMPLE_RATE:
            break
    soundfile.write(directory / "speech.wav", np.concatenate(waves)[: seconds * SAMPLE_RATE], SAMPLE_RATE)
    return directory / "speech.wav"


def _write_video(path: Path, seconds: int) -> Path:
    """NASA's portrait of Eileen Collins, swaying and with grain, as H.264 with no B-frames, like a camera's."""
    from skimage.data import astronaut

    portrait, rng = np.asarray(Image.fromarray(astronaut()).resize((1400, 1400))), np.random.default_rng(0)
    grain = rng.integers(0, 6, (720 + FRAME_RATE, 1280, 1), np.uint8)
    with av.open(path, "w") as container:
        settings = {"preset": "veryfast", "tune": "zerolatency"}
        stream: Any = container.add_stream("libx264", FRAME_RATE, settings, width=1280, height=720)
        for index in range(seconds * FRAME_RATE):
            left, top = round(60 + 60 * np.sin(index / 20)), round(20 + 20 * np.sin(index / 13))
            image = np.minimum(portrait[top : top + 720, left : left + 1280], 250) + grain[index % FRAME_RATE :][:720]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path
