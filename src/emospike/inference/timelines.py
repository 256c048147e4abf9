"""Predict labels over time. Files are streamed, so memory use doesn't depend on their length."""

import heapq
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from emospike.data.channels import Channel, ChannelChoice, check_channel_choice, select_channels, stream_channel
from emospike.data.modalities import FACES, SPEECH
from emospike.data.samples import decode_sample, get_sample_name
from emospike.errors import EmospikeError, NoDetectionError, SampleError
from emospike.inference.multimodal import combine_windows
from emospike.inference.predictions import CLIP_SECONDS, Prediction, predict_samples
from emospike.inference.predictor import Predictor
from emospike.inference.speech import predict_clip_utterances, predict_utterances
from emospike.inference.video import VideoPredictor
from emospike.io.audio import SAMPLE_RATE
from emospike.io.files import get_file_kind
from emospike.io.images import convert_image_array
from emospike.io.video import Frame, create_evenly_timed_frames, get_audio_delay, is_video_or_sequence, read_frames


def predict_timeline(
    model: Predictor, sample: Any, hop: int | None = None, channel: ChannelChoice = None
) -> Iterator[Prediction]:
    """Return an iterator of rows with `start` and `end` in seconds, `label` and `scores`.

    A speech model gives a row for each utterance in `channel` of `sample`, and a face model a row for each face in each
    window of `hop` frames. The arguments are validated immediately, and `sample` is read during iteration.
    """
    model.require_classes()
    check_hop(model, hop)
    check_channel(model, channel)
    if model.modality_ not in (FACES, SPEECH):
        raise EmospikeError(f"{model.model_name} has no timeline for {model.modality_}")
    return _generate_timeline(model, model.convert_samples([sample])[0], hop, channel)


def check_hop(model: Predictor, hop: int | None) -> None:
    """Raise `EmospikeError` unless `hop` is None, or is a positive frame count for a `model` that reads frames."""
    if hop is None:
        return
    if not model.modality_.is_visual:
        raise EmospikeError(f"hop {hop}: it counts frames, so it doesn't apply to {model.modality_}")
    if hop < 1:
        raise EmospikeError(f"hop {hop}: it must be one frame or more")


def check_channel(model: Predictor, channel: ChannelChoice) -> None:
    """Raise `EmospikeError` unless `channel` is None, or is a valid choice and `model` is a speech model."""
    check_channel_choice(channel)
    if channel is not None and model.modality_ != SPEECH:
        raise EmospikeError(f"channel {channel}: it selects audio, so it doesn't apply to {model.modality_}")


def predict_combined_timeline(
    face_model: Predictor, speech_model: Predictor, path: str, hop: int | None = None, channel: ChannelChoice = None
) -> Iterator[Prediction]:
    """Return the timeline rows of the video at `path`, combined from `face_model` and `speech_model`."""
    if get_file_kind(path) != "video":
        raise SampleError("not a video, which is what a face model and a speech model label together")
    delay = get_audio_delay(path)
    audio_rows = predict_audio_timeline(speech_model, path, select_channels(path, channel))
    utterances = (row | {"start": row["start"] + delay, "end": row["end"] + delay} for row in audio_rows)
    windows = VideoPredictor(face_model).predict_windows(read_frames(path), hop)
    return _merge_gaps(combine_windows(windows, utterances))


def predict_audio_timeline(
    model: Predictor, sample: Any, channels: list[Channel], clip_prediction: Prediction | None = None
) -> Iterator[Prediction]:
    """Return the timeline rows of all `channels` of `sample` in order of time, each with its `channel`.

    If `channels` is empty, return the rows of the mix. `clip_prediction` is then the prediction for the whole of a
    short clip, if the caller has already computed it.
    """
    if not channels:
        return _predict_channel(model, sample, None, clip_prediction)

    def predict_numbered_rows(channel: Channel) -> Iterator[Prediction]:
        for row in _predict_channel(model, sample, channel):
            yield {"channel": channel.number} | row

    return iter(heapq.merge(*map(predict_numbered_rows, channels), key=lambda row: row["start"]))


def read_short_clip(sample: Any, channel: Channel | None = None) -> np.ndarray | None:
    """Return the 16 kHz waveform of `channel` of `sample`: empty if it is silent, and None if over `CLIP_SECONDS`."""
    blocks = []
    length = 0
    try:
        for block in stream_channel(sample, channel):
            blocks.append(block)
            length += len(block)
            if length > CLIP_SECONDS * SAMPLE_RATE:
                return None
    except NoDetectionError:
        return np.zeros(0, np.float32)
    return np.concatenate(blocks)


def _generate_timeline(model: Predictor, sample: Any, hop: int | None, channel: ChannelChoice) -> Iterator[Prediction]:
    try:
        if model.modality_ == SPEECH:
            yield from predict_audio_timeline(model, sample, select_channels(sample, channel))
        else:
            yield from _merge_gaps(VideoPredictor(model).predict_windows(_read_sample_frames(sample), hop))
    except SampleError as error:
        raise EmospikeError(f"{get_sample_name(sample, 0)}: {error}") from None


def _predict_channel(
    model: Predictor, sample: Any, channel: Channel | None, clip_prediction: Prediction | None = None
) -> Iterator[Prediction]:
    """Yield the timeline rows of one `channel`, or of the mix if it is None."""
    waveform = read_short_clip(sample, channel)
    if waveform is None:
        yield from predict_utterances(model, stream_channel(sample, channel))
    elif len(waveform):
        if clip_prediction is None:
            clip = sample if channel is None else (waveform, SAMPLE_RATE)
            clip_prediction = predict_samples(model, [clip])[0]
        yield from predict_clip_utterances(model, waveform, clip_prediction)


def _read_sample_frames(sample: Any) -> Iterator[Frame]:
    if isinstance(sample, str) and is_video_or_sequence(sample):
        return read_frames(sample)
    if isinstance(sample, str) or _is_single_image(np.shape(sample)):
        decode_sample(sample, FACES)  # Raises a more specific error if the sample is not an image either.
        raise SampleError("a single image has no timeline; give a video, or a directory or an array of frames")
    return create_evenly_timed_frames(partial(convert_image_array, np.asarray(frame)) for frame in sample)


def _is_single_image(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is that of one image. A colour image has three axes, with at most 4 channels last."""
    return len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4)


def _merge_gaps(windows: Iterable[list[Prediction]]) -> Iterator[Prediction]:
    """Yield the rows of `windows`, with adjacent rows that have no label merged into one."""
    gap: Prediction | None = None
    for row in chain.from_iterable(windows):
        if gap is not None:
            if row["label"] is None and gap["end"] == row["start"]:
                gap["end"] = row["end"]
                continue
            yield gap
            gap = None
        if row["label"] is None:
            gap = row
        else:
            yield row
    if gap is not None:
        yield gap
