"""One object per modality, with everything that differs between faces, speech, eye clips and plain arrays."""

from typing import Any, ClassVar

import numpy as np

from emospike.data import content_comparison
from emospike.data.perceptual_hashes import hash_array, hash_audio, hash_image, hash_recording
from emospike.data.synthetic_samples import create_synthetic_audio, create_synthetic_image, create_synthetic_recording
from emospike.errors import EmospikeError, SampleError
from emospike.io.audio import convert_audio_array, read_audio
from emospike.io.events.arrays import convert_event_array
from emospike.io.events.reading import read_recording
from emospike.io.events.recording import EyeRecording
from emospike.io.images import convert_image_array, read_image
from emospike.preprocessing.faces.cascade import require_not_blank
from emospike.preprocessing.faces.key_frames import read_image_or_key_frame
from emospike.preprocessing.noise.audio import AUDIO_TRAINING_NOISE
from emospike.preprocessing.noise.registry import list_noise_kinds
from emospike.utils.cache import Arrays


class Modality(str):
    """A kind of sample. It is a string equal to its name, which is what users pass and saved files hold.

    A decoded sample is an `EyeRecording` for eye clips, and an array for the other modalities.
    """

    # The file kinds that it reads. A file's default modality is the first in `MODALITIES` that reads its kind.
    file_kinds: ClassVar[tuple[str, ...]]
    # The kinds of noise that can be added.
    noise_kinds: ClassVar[tuple[str, ...]] = ()
    # The minimum and maximum level of each kind of noise that augmented training samples get.
    training_noise_levels: ClassVar[dict[str, tuple[float, float]]] = {}
    # Whether an encoding's columns are time steps, so that its width varies.
    along_time: ClassVar[bool] = False
    # Whether a sample is a sequence of images, such as a video or a directory of frames.
    is_image_sequence: ClassVar[bool] = False
    # Whether it reads a video's frames and not its soundtrack.
    is_visual: ClassVar[bool] = False
    # The encoders that detect what is to be classified, and reject a sample that lacks it.
    screening_encoders: ClassVar[tuple[str, ...]] = ()
    # The maximum number of encodings to hold in memory at once.
    max_batch_size: ClassVar[int] = 128
    # The maximum distance between near copies' perceptual hashes, at unit length. With 0, only equal samples match.
    max_copy_distance: ClassVar[float] = 0
    # Whether a mirror image counts as a copy.
    matches_mirror_images: ClassVar[bool] = False

    def decode_file(self, path: str) -> Any:
        """Return the decoded sample in the file or frame directory at `path`."""
        raise NotImplementedError

    def decode_array(self, array: np.ndarray, /) -> Any:
        """Return the decoded sample that `array` holds."""
        raise NotImplementedError

    def decode_waveform(self, waveform: np.ndarray, rate: float, /) -> Any:
        """Return the decoded sample for `waveform`, whose sample `rate` is in Hz."""
        raise SampleError(f"a sound with its rate, but this model is for {self}")

    def compute_hash(self, decoded: Any, /) -> np.ndarray:
        """Return the perceptual hash of `decoded`, as `HASH_LENGTH` int8 values."""
        raise NotImplementedError

    def extract_content(self, decoded: Any, /) -> Arrays:
        """Return what `is_same_content` compares, for a sample whose perceptual hash is close to another's."""
        raise NotImplementedError

    def is_same_content(self, first: Arrays, second: Arrays, /) -> bool:
        """Return whether two results of `extract_content` are from copies of one sample."""
        raise NotImplementedError

    def create_synthetic_sample(self) -> Any:
        """Return a fixed, synthetic, decoded sample."""
        raise NotImplementedError

    def validate_sample(self, decoded: Any, /) -> None:
        """Raise `SampleError` if `decoded` is invalid in a corpus, as a blank image is."""

    def check_noise(self, kind: str) -> None:
        """Raise `EmospikeError` unless noise of this `kind` applies to the modality."""
        if kind not in self.noise_kinds:
            advice = f"; use {', '.join(self.noise_kinds)}" if self.noise_kinds else ""
            raise EmospikeError(f"{kind} noise doesn't apply to {self}{advice}")


class Faces(Modality):
    """Still images of faces."""

    file_kinds = ("image", "video")
    is_visual = True
    noise_kinds = list_noise_kinds("image")
    training_noise_levels: ClassVar = {"salt-pepper": (0.05, 0.6), "gaussian": (0.02, 0.12)}
    screening_encoders = ("despeckle", "face-crop")
    max_batch_size = 1024
    max_copy_distance = 0.18
    matches_mirror_images = True
    decode_file = staticmethod(read_image_or_key_frame)
    decode_array = staticmethod(convert_image_array)
    validate_sample = staticmethod(require_not_blank)
    compute_hash = staticmethod(hash_image)
    extract_content = staticmethod(content_comparison.extract_face_content)
    is_same_content = staticmethod(content_comparison.is_same_face)
    create_synthetic_sample = staticmethod(create_synthetic_image)


class Speech(Modality):
    """Audio recordings of speech."""

    file_kinds = ("audio", "video")
    noise_kinds = list_noise_kinds("audio")
    training_noise_levels = AUDIO_TRAINING_NOISE
    along_time = True
    max_copy_distance = 0.3
    decode_file = staticmethod(read_audio)
    decode_waveform = staticmethod(convert_audio_array)
    compute_hash = staticmethod(hash_audio)
    extract_content = staticmethod(content_comparison.extract_speech_content)
    is_same_content = staticmethod(content_comparison.is_same_speech)
    create_synthetic_sample = staticmethod(create_synthetic_audio)

    def decode_array(self, array: np.ndarray) -> np.ndarray:
        raise SampleError(
            f"an array of shape {array.shape} with no sample rate. Give a sound as (waveform, rate), or set "
            'sample_rate; reshape a flattened image to (height, width); for plain vectors, pass modality="arrays"'
        )


class Eyes(Modality):
    """Clips of an eye, from an event camera or a video."""

    file_kinds = ("events", "table", "video")
    noise_kinds = list_noise_kinds("events")
    is_image_sequence = True
    is_visual = True
    max_copy_distance = Faces.max_copy_distance
    matches_mirror_images = True
    decode_file = staticmethod(read_recording)
    decode_array = staticmethod(convert_event_array)
    validate_sample = staticmethod(EyeRecording.require_no_long_pause)
    compute_hash = staticmethod(hash_recording)
    extract_content = staticmethod(content_comparison.extract_motion_content)
    is_same_content = staticmethod(content_comparison.is_same_motion)
    create_synthetic_sample = staticmethod(create_synthetic_recording)


class PlainArrays(Modality):
    """Generic 2-D arrays, such as images of digits or precomputed spectrograms."""

    file_kinds = ("image",)
    noise_kinds = Faces.noise_kinds
    training_noise_levels = Faces.training_noise_levels
    max_batch_size = Faces.max_batch_size
    decode_file = staticmethod(read_image)
    compute_hash = staticmethod(hash_array)
    create_synthetic_sample = staticmethod(create_synthetic_image)

    def decode_array(self, array: np.ndarray) -> np.ndarray:
        """Return `array` as 2-D float32. A vector becomes one row, and uint8 is scaled to 0..1 as an image file is."""
        if array.ndim > 2 or array.dtype.names:
            raise SampleError(f"an array of shape {array.shape} is not a plain 2-D array")
        return np.atleast_2d(array).astype(np.float32) / np.float32(255 if array.dtype == np.uint8 else 1)


SPEECH = Speech("speech")
FACES = Faces("faces")
EYES = Eyes("eyes")
ARRAYS = PlainArrays("arrays")
# Speech is first, so that a video is read for its soundtrack unless the user names a modality.
MODALITIES = (SPEECH, FACES, EYES, ARRAYS)


def as_modality(name: str) -> Modality:
    """Return the `Modality` called `name`."""
    if name not in MODALITIES:
        raise EmospikeError(f"modality '{name}': choose from {', '.join(MODALITIES)}")
    return MODALITIES[MODALITIES.index(name)]
