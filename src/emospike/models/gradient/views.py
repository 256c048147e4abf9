"""Fixed-size views of faces or spectrograms: random ones to train on, and fixed ones to test on.

The host only draws the random numbers. The views are extracted on the device.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from emospike.errors import EmospikeError
from emospike.models.batches import Batch, send_array, send_arrays
from emospike.utils.threads import split_range

# Each chunk has (steps, samples, height, width) views, and their (steps, samples) weights in each sample's mean.
ViewChunks = Iterator[tuple[torch.Tensor, np.ndarray]]

# The (down, right) shifts of a face's test views, in units of `TEST_SHIFT_PIXELS`.
TEST_SHIFTS = ((0, 0), (-1, -1), (1, 1), (-1, 1), (1, -1))
TEST_SHIFT_PIXELS = 2
# At `strength` 1: the largest rotation in radians, log zoom, and horizontal and vertical shift in half image sizes.
MAX_TRANSFORM = np.array([0.22, 0.15, 0.14, 0.14])
# The neurons are reset after this many steps, which bounds memory.
MAX_WINDOW_STEPS = 64
MAX_STREAM_STEPS = 1500


def require_equal_sizes(faces: Sequence[np.ndarray]) -> None:
    """Raise `EmospikeError` unless all `faces` have one shape."""
    shapes = sorted({face.shape for face in faces})
    if len(shapes) > 1:
        raise EmospikeError(
            f"the encoded faces differ in size, from {shapes[0]} to {shapes[-1]}; put face-crop among the encoders"
        )


def upload_standardised_faces(faces: list[np.ndarray], device: torch.device) -> torch.Tensor:
    """Return `faces` as one standardised (faces, height, width) tensor on `device`."""
    require_equal_sizes(faces)
    return standardise_faces(send_array(np.array(faces, np.float32), device))


def standardise_faces(faces: torch.Tensor) -> torch.Tensor:
    """Standardise each of the (faces, height, width) `faces` by its own mean and standard deviation."""
    deviation, mean = torch.std_mean(faces, dim=(1, 2), keepdim=True, correction=0)
    return (faces - mean) / (deviation + 0.02)


def create_random_face_views(
    faces: torch.Tensor, views_per_face: int, strength: float, mirror: bool, rng: np.random.Generator
) -> torch.Tensor:
    """Return (views_per_face, faces, height, width) views, each transformed at random and every other one masked."""
    draws = draw_face_views(views_per_face * len(faces), faces.shape[1:], strength, mirror, rng)
    return build_face_views(faces, views_per_face, send_arrays(draws, faces.device))


def draw_face_views(
    view_count: int, size: Sequence[int], strength: float, mirror: bool, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each view's transform, and the rows and columns of the square that is masked in every other view."""
    transforms = draw_transforms(view_count, strength, mirror, rng)
    mask_size = round(0.25 * strength * min(size))
    masked_count = (view_count + 1) // 2
    corners = rng.integers(0, np.array(size) - mask_size + 1, (view_count, 2))[:masked_count]
    return {
        "transforms": transforms,
        "row_mask": create_interval_masks(corners[:, 0], mask_size, size[0]),
        "column_mask": create_interval_masks(corners[:, 1], mask_size, size[1]),
    }


def build_face_views(faces: torch.Tensor, views_per_face: int, draws: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return (views_per_face, faces, height, width) views. `draws` is the result of `draw_face_views`."""
    views = transform_images(faces.repeat(views_per_face, 1, 1)[:, None], draws["transforms"])[:, 0]
    views[::2].masked_fill_(draws["row_mask"][:, :, None] & draws["column_mask"][:, None], 0)
    return views.unflatten(0, (views_per_face, -1))


def draw_transforms(count: int, strength: float, mirror: bool, rng: np.random.Generator) -> np.ndarray:
    """Return (count, 2, 3) affine matrices that rotate, zoom, shift and, with `mirror`, flip half of the images."""
    angle, log_zoom, shift_x, shift_y = rng.uniform(-1, 1, (4, count)) * strength * MAX_TRANSFORM[:, None]
    cos = np.exp(log_zoom) * np.cos(angle)
    sin = np.exp(log_zoom) * np.sin(angle)
    flip = rng.choice([-1 if mirror else 1, 1], count)
    matrices = np.stack([cos * flip, -sin, shift_x, sin * flip, cos, shift_y], axis=1)
    return matrices.reshape(-1, 2, 3).astype(np.float32)


def transform_images(images: torch.Tensor, transforms: torch.Tensor) -> torch.Tensor:
    """Apply one affine matrix to all channels of each of the (count, channels, height, width) `images`."""
    grid = functional.affine_grid(transforms, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def create_interval_masks(starts: np.ndarray, lengths: np.ndarray | int, size: int) -> np.ndarray:
    """Return a mask of `size` elements for each of `starts`, which is true for `lengths` elements from there."""
    offsets = np.arange(size) - starts[..., None]
    return (offsets >= 0) & (offsets < lengths)


def create_fixed_face_views(faces: torch.Tensor, views_per_face: int, mirror: bool) -> torch.Tensor:
    """Return (views_per_face, faces, height, width) views: each face and its mirror image, at each of `TEST_SHIFTS`."""
    height, width = faces.shape[1:]
    padded = functional.pad(faces, [TEST_SHIFT_PIXELS] * 4, mode="replicate")
    views = []
    for shift_y, shift_x in TEST_SHIFTS:
        top = TEST_SHIFT_PIXELS * (1 + shift_y)
        left = TEST_SHIFT_PIXELS * (1 + shift_x)
        shifted = padded.narrow(1, top, height).narrow(2, left, width)
        views += [shifted, shifted.flip(2) if mirror else shifted]
    return torch.stack(views[:views_per_face])


def iterate_fixed_windows(clips: Batch, width: int) -> ViewChunks:
    """Yield (steps, clips, bands, width) windows of `clips`, a quarter of `width` apart, and their weights."""
    hop = compute_hop(width)
    window_counts = (np.maximum(clips.widths, width) + 2 * hop - width) // hop + 1
    return _iterate_windows(clips, width, window_counts, hop, first_frame=-hop, max_steps=MAX_WINDOW_STEPS)


def iterate_stream_windows(clips: Batch, width: int, max_padding: int, max_steps: int) -> ViewChunks:
    """Yield consecutive (steps, clips, width, bands) windows of `clips`, and their weights."""
    window_counts = np.maximum((np.array(clips.widths) + max_padding) // width, 1)
    chunks = _iterate_windows(clips, width, window_counts, hop=width, first_frame=0, max_steps=max_steps)
    for windows, weights in chunks:
        yield windows.mT.contiguous(), weights


def describe_stream(width: int, max_padding: int, max_steps: int) -> str:
    """Describe `iterate_stream_windows` for the user of an exported network."""
    return (
        f"The encoding, as {width} frames by its bands at a time. The clip loops to fill the first view, and a last "
        f"one that lacks at most {max_padding} frames; other frames left over are dropped. emospike puts the neurons "
        f"back at rest after every {max_steps} steps."
    )


def describe_windows(width: int) -> str:
    """Describe `iterate_fixed_windows` for the user of an exported network."""
    hop = compute_hop(width)
    return (
        f"Windows of {width} frames of the encoding, {hop} apart from frame {-hop}; the clip loops to "
        f"fill them. emospike puts any neurons back at rest after every {MAX_WINDOW_STEPS}."
    )


def describe_face_views(views_per_face: int, mirror: bool) -> str:
    """Describe `standardise_faces` and `create_fixed_face_views` for the user of an exported network."""
    second_view = "its mirror image" if mirror else "it again"
    return (
        f"The encoding less its mean, over its deviation plus 0.02. The first {views_per_face} of: it, then "
        f"{second_view}, shifted in turn by {TEST_SHIFT_PIXELS} pixels times each of {TEST_SHIFTS}."
    )


def compute_hop(width: int) -> int:
    """Return the frames from one overlapping test window of `width` frames to the next."""
    return max(1, width // 4)


def _iterate_windows(
    clips: Batch, width: int, window_counts: np.ndarray, hop: int, first_frame: int, max_steps: int
) -> ViewChunks:
    for span in split_range(window_counts.max(), max_steps):
        window_indices = np.arange(span.start, span.stop)[:, None]
        weights = (window_indices < window_counts) / window_counts
        yield _extract_windows(clips, first_frame + window_indices * hop, width), weights


def _extract_windows(clips: Batch, starts: np.ndarray, width: int) -> torch.Tensor:
    """Return (windows, clips, bands, width) windows for (windows, 1) `starts`. Frame indices wrap around each clip."""
    device = clips.columns.device
    frame_indices = send_array((starts[..., None] + np.arange(width)) % np.array(clips.widths)[:, None], device)
    clip_indices = torch.arange(len(clips.widths), device=device)[:, None]
    return clips.columns[clip_indices, frame_indices].mT.contiguous()
