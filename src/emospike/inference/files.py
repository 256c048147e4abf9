"""Predict the files, directories and zip archives that a user names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from emospike.data.channels import Channel, ChannelChoice, select_channels
from emospike.data.corpora import see
from emospike.data.modalities import FACES, SPEECH, Modality
from emospike.data.samples import compute_content_key, decode_sample
from emospike.encoders.faces import Crop
from emospike.errors import EmospikeError, NoDetectionError, SampleError
from emospike.inference.multimodal import NO_FACE_OR_SPEECH, sort_by_modality
from emospike.inference.predictions import (
    CLIP_SECONDS,
    Prediction,
    average_predictions,
    create_refusal,
    predict_samples,
    try_predict_samples,
)
from emospike.inference.predictor import Predictor
from emospike.inference.speech import NO_SPEECH
from emospike.inference.timelines import (
    check_channel,
    check_hop,
    predict_audio_timeline,
    predict_combined_timeline,
    read_short_clip,
)
from emospike.inference.video import VideoPredictor
from emospike.io.files import DOCUMENT_SUFFIXES, get_file_kind, get_suffix, list_files
from emospike.io.video import is_video_or_sequence
from emospike.preprocessing.faces.cascade import NO_FACE
from emospike.utils.progress import track_progress
from emospike.utils.threads import map_threads, split_range

# A JSON object with `path` and `reason`.
SkippedFile = dict[str, str]
FileResult = Prediction | EmospikeError
# The number of files that are read in parallel and scored together.
FILE_BATCH_SIZE = 256


def predict_files(
    model: Predictor,
    paths: Sequence[str],
    hop: int | None = None,
    second_model: Predictor | None = None,
    channel: ChannelChoice = None,
) -> tuple[list[Prediction], list[SkippedFile]]:
    """Return an entry for each readable file in or under `paths`, and the files that were skipped.

    An entry has `path`, `label` and `scores`, and `faces` or `timeline`. `hop` and `channel` are as in
    `predict_timeline`. With a `second_model`, a face model and a speech model label videos together.
    """
    model.require_classes()
    if second_model is not None:
        model, second_model = sort_by_modality(model, second_model)
    check_hop(model, hop)
    check_channel(model if second_model is None else second_model, channel)
    file_kinds = model.modality_.file_kinds if second_model is None else ("video",)
    sample_paths, unsupported = _expand_paths(paths, model.modality_, file_kinds)
    if hop and model.modality_ == FACES and sample_paths and not any(map(is_video_or_sequence, sample_paths)):
        raise EmospikeError(f"hop {hop}: it counts a video's frames, but none of the files is a video")
    entries: list[Prediction] = []
    skipped: list[SkippedFile] = []
    with model.prediction_context():
        batches = (sample_paths[span] for span in split_range(len(sample_paths), FILE_BATCH_SIZE))
        results = (result for batch in batches for result in _predict_batch(model, second_model, batch, hop, channel))
        for result, path in zip(track_progress(results, "Predicting", len(sample_paths)), sample_paths, strict=True):
            if isinstance(result, EmospikeError):
                skipped.append({"path": path, "reason": str(result).removeprefix(f"{path}: ")})
            else:
                entries.append({"path": path} | result)
    skipped += unsupported
    if not entries:
        raise EmospikeError(f"{skipped[0]['path']}: {skipped[0]['reason']}")
    return entries, skipped


def exceeds_clip_duration(timeline: list[Prediction]) -> bool:
    """Return whether `timeline` ends after `CLIP_SECONDS`."""
    return bool(timeline) and timeline[-1]["end"] > CLIP_SECONDS


def _predict_batch(
    model: Predictor, second_model: Predictor | None, paths: list[str], hop: int | None, channel: ChannelChoice
) -> Iterator[FileResult]:
    if second_model is not None:
        return (_try_call(partial(_predict_combined, model, second_model, hop, channel), path) for path in paths)
    if model.modality_ == SPEECH:
        return _predict_audio_files(model, paths, channel)
    if model.modality_ == FACES:
        return _predict_images_and_videos(model, paths, hop)
    if model.modality_.is_image_sequence:
        return (_try_call(partial(_predict_recording, model, hop), path) for path in paths)
    return iter(try_predict_samples(model, paths))


def _try_call[Result](function: Callable[[str], Result], path: str) -> Result | SampleError:
    """Return `function(path)`, or a copy of its error. The original's traceback would keep the sample in memory."""
    try:
        return function(path)
    except NoDetectionError as error:
        return NoDetectionError(str(error))
    except EmospikeError as error:
        try:
            compute_content_key(path)  # Raises a more specific error for a file that holds no data.
        except SampleError as specific_error:
            return specific_error
        return SampleError(str(error))


def _try_map[Result](function: Callable[[str], Result], paths: list[str]) -> dict[str, Result | SampleError]:
    """Return the result or error of `function` for each of `paths`, computed in parallel."""
    return dict(zip(paths, map_threads(lambda path: _try_call(function, path), paths), strict=True))


def _predict_images_and_videos(model: Predictor, paths: list[str], hop: int | None) -> Iterator[FileResult]:
    predictor = VideoPredictor(model)
    image_paths = [path for path in paths if not is_video_or_sequence(path)]
    crops_by_path = _try_map(lambda path: predictor.crop_faces(decode_sample(path, FACES)), image_paths)
    all_crops: list[Crop] = []
    for path in image_paths:
        image_crops = crops_by_path[path]
        if isinstance(image_crops, list):
            all_crops += image_crops
    face_predictions = iter(predictor.predict_crops(all_crops))
    for path in paths:
        crops = crops_by_path.get(path)
        if crops is None:
            yield _try_call(partial(_predict_recording, model, hop), path)
        elif isinstance(crops, NoDetectionError):
            yield create_refusal(crops) | {"faces": []}
        elif isinstance(crops, SampleError):
            yield crops
        else:
            faces = [next(face_predictions) for _ in crops]
            if model.overrides_prediction():  # An overridden method may use the path, and not only the pixels.
                faces[0] |= predict_samples(model, [path])[0]
            yield {key: value for key, value in faces[0].items() if key != "box"} | {"faces": faces}


def _predict_audio_files(model: Predictor, paths: list[str], channel: ChannelChoice) -> Iterator[FileResult]:
    channels_by_path = _try_map(lambda path: select_channels(path, channel), paths)
    # Short clips whose channels are mixed are scored in one batch.
    is_short_clip = _try_map(lambda path: channels_by_path[path] == [] and read_short_clip(path) is not None, paths)
    clip_paths = [path for path in paths if is_short_clip[path] is True]
    clip_results = dict(zip(clip_paths, try_predict_samples(model, clip_paths), strict=True))

    def predict_path(path: str) -> Prediction:
        channels = channels_by_path[path]
        if isinstance(channels, EmospikeError):
            raise channels
        clip_result = clip_results.get(path)
        if isinstance(clip_result, EmospikeError):
            raise clip_result
        return _predict_audio_file(model, path, channels, clip_result)

    return (_try_call(predict_path, path) for path in paths)


def _predict_audio_file(
    model: Predictor, path: str, channels: list[Channel], clip_prediction: Prediction | None
) -> Prediction:
    timeline = list(predict_audio_timeline(model, path, channels, clip_prediction))
    # A clip that has a label but no utterance counts as having no speech.
    if clip_prediction is None or (clip_prediction["label"] is not None and not timeline):
        return _summarize_timeline(timeline, NO_SPEECH) | {"timeline": timeline}
    return clip_prediction | {"timeline": timeline}


def _predict_recording(model: Predictor, hop: int | None, path: str) -> Prediction:
    """Predict a video or an event recording. A short one with a single face gets the result of `model.predict`."""
    timeline = list(model.timeline(path, hop))
    prediction = _summarize_timeline(timeline, NO_FACE)
    has_single_face = all(row.get("face", 1) == 1 for row in timeline)
    if prediction["label"] is not None and has_single_face and not exceeds_clip_duration(timeline):
        clip_prediction = predict_samples(model, [path])[0]
        if clip_prediction["label"] is not None:
            prediction = clip_prediction
    return prediction | {"timeline": timeline}


def _predict_combined(
    face_model: Predictor, speech_model: Predictor, hop: int | None, channel: ChannelChoice, path: str
) -> Prediction:
    timeline = list(predict_combined_timeline(face_model, speech_model, path, hop, channel))
    rows_with_both_parts = [row for row in timeline if len(row["parts"]) == 2]
    return _summarize_timeline(rows_with_both_parts or timeline, NO_FACE_OR_SPEECH) | {"timeline": timeline}


def _summarize_timeline(timeline: list[Prediction], refusal_reason: str) -> Prediction:
    """Return the mean prediction over time, of the face or channel with the longest total duration."""
    tracks: dict[int | None, list[Prediction]] = defaultdict(list)
    durations: dict[int | None, float] = defaultdict(float)
    for row in timeline:
        if row["label"] is not None:
            track_id = row.get("face", row.get("channel"))
            tracks[track_id].append(row)
            durations[track_id] += row["end"] - row["start"]
    if not tracks:
        return create_refusal(refusal_reason)
    rows = tracks[max(durations, key=durations.__getitem__)]
    return average_predictions(rows, weights=[max(row["end"] - row["start"], 1e-3) for row in rows])


def _expand_paths(
    paths: Sequence[str], modality: Modality, file_kinds: tuple[str, ...]
) -> tuple[list[str], list[SkippedFile]]:
    """Return `paths` with each directory or zip archive replaced by its samples, and the files that are skipped."""
    sample_paths: list[str] = []
    skipped: list[SkippedFile] = []
    readers = f"a model for {modality} reads" if file_kinds == modality.file_kinds else "the two models read together"
    for path in paths:
        is_archive = get_suffix(path) == ".zip" and Path(path).is_file()
        if not (is_archive or Path(path).is_dir()):
            sample_paths.append(path)
            continue
        samples, unsupported_files = _scan_directory(Path(path), modality, file_kinds)
        sample_paths += samples
        skipped += [{"path": file, "reason": f"not a kind of file that {readers}"} for file in unsupported_files]
        if not samples:
            skipped.insert(0, {"path": path, "reason": f"holds no files that {readers}"})
    return sample_paths, skipped


def _scan_directory(directory: Path, modality: Modality, file_kinds: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Return the samples in a directory or zip archive, and the files in it that are not of one of `file_kinds`."""
    files = list_files(directory)
    kinds = {file: get_file_kind(file) for file in files if get_suffix(file) not in DOCUMENT_SUFFIXES}
    samples = [file for file, kind in kinds.items() if kind in file_kinds and Path(file).stem.lower() != "manifest"]
    if not modality.is_image_sequence:
        return samples, [file for file, kind in kinds.items() if kind not in (*file_kinds, "table")]
    # Outside the SEE corpus's layout, each directory of images is one sequence of frames.
    see_sequences = [row["path"] for row in see.scan(files, modality)]
    image_directories = {file.rpartition("/")[0] or "." for file, kind in kinds.items() if kind == "image"}
    return samples + (see_sequences or sorted(image_directories)), []
