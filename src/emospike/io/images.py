"""Read images as greyscale float32 arrays of shape (height, width), with values in 0..1."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from emospike.errors import SampleError
from emospike.io.containers import open_container
from emospike.io.files import open_file

MAX_PIXELS = 64_000_000
MIN_SIDE = 8
HEIF_BRANDS = [b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")]
# The weights of red, green and blue in ITU-R BT.601, which Pillow uses too.
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

# `MAX_PIXELS` is lower than the size at which Pillow warns.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(path: str) -> np.ndarray:
    """Return the image at `path` in greyscale, in its EXIF orientation, with transparent pixels white."""
    try:
        with _open_image(path) as image:
            check_image_size(*image.size)
            if _is_16_bit_colour_png(image):
                return _read_16_bit_colour_png(path)
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_greyscale(image)
    except UnidentifiedImageError:
        raise SampleError("not an image, or a damaged one") from None
    except Image.DecompressionBombError:
        raise SampleError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except SampleError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise SampleError(f"a damaged image ({error})") from None


def read_rgb_image(path: str) -> Image.Image:
    """Return the image at `path`, which `read_image` must accept, in RGB. One of over 8 bits a channel is grey."""
    with _open_image(path) as image:
        if image.mode.startswith(("I", "F")) or _is_16_bit_colour_png(image):
            return Image.fromarray(to_uint8(read_image(path))).convert("RGB")
        return _composite_on_white(ImageOps.exif_transpose(image)).convert("RGB")


def convert_image_array(array: np.ndarray, white_level: int | None = None) -> np.ndarray:
    """Return `array`, of shape (height, width) or (height, width, channels), as a greyscale image.

    Its values are uint8, uint16, or numbers in 0..1 or 0..255. `white_level` is the value that maps to 1, and is
    inferred by default.
    """
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        raise SampleError(f"an array of shape {array.shape} is not an image")
    check_image_size(*array.shape[:2])
    if array.ndim == 3 and array.dtype == np.uint8:
        return _convert_to_greyscale(Image.fromarray(array))
    image = array.astype(np.float32) / np.float32(white_level or infer_white_level(array))
    if not -0.5 <= image.min() <= image.max() <= 1.5:
        raise SampleError(f"pixel values must be in 0..1 or 0..255, but range from {array.min()} to {array.max()}")
    if image.ndim == 3:
        image = image[..., :3] @ LUMA_WEIGHTS
    return np.clip(image, 0, 1)


def infer_white_level(array: np.ndarray) -> int:
    """Return the pixel value that means white in `array`.

    Cameras store 10, 12 or 14 bits in uint16 without declaring it, so the smallest bit depth that fits is assumed.
    """
    if array.dtype == np.uint8:
        return 255
    maximum = array.max()
    if array.dtype.kind == "u" and array.itemsize == 2:
        return next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if maximum < 2**bits)
    return 255 if maximum > 1.5 else 1


def could_be_image(array: np.ndarray) -> bool:
    """Return whether `convert_image_array` accepts `array`."""
    try:
        convert_image_array(array)
    except SampleError:
        return False
    return True


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return `image` with shape (`height`, `width`). The result is antialiased, and stays within the input's range."""
    if image.shape == (height, width):
        return image
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def check_image_size(width: int, height: int) -> None:
    """Raise `SampleError` if `width` × `height` is over `MAX_PIXELS`, or if either is under `MIN_SIDE`."""
    if width * height > MAX_PIXELS:
        raise SampleError(f"{width} × {height} is over the limit of {MAX_PIXELS:,} pixels")
    if min(width, height) < MIN_SIDE:
        raise SampleError(f"{width} × {height} is too small; each side needs {MIN_SIDE} pixels")


def to_uint8(image: np.ndarray) -> np.ndarray:
    """Return `image`, whose values are in 0..1, as uint8 in 0..255."""
    return np.rint(image * 255).astype(np.uint8)


@contextmanager
def _open_image(path: str) -> Iterator[ImageFile.ImageFile]:
    with open_file(path) as file:
        if file.read(12)[4:] in HEIF_BRANDS:
            from pillow_heif import register_heif_opener

            register_heif_opener()
        with Image.open(file) as image:
            yield image


def _is_16_bit_colour_png(image: ImageFile.ImageFile) -> bool:
    return image.mode in ("RGB", "RGBA") and image.format == "PNG" and ";16" in str(image.tile[0].args)


def _read_16_bit_colour_png(path: str) -> np.ndarray:
    """Decode with FFmpeg. Pillow keeps only the upper 8 of the 16 bits, which leaves 4 bits of a 12-bit image."""
    with open_container(path) as container:
        pixels = next(container.decode(video=0)).to_ndarray(format="rgba64le")
    opacity = pixels[..., 3] / np.float32(max(1, pixels[..., 3].max()))
    return convert_image_array(pixels[..., :3]) * opacity + (1 - opacity)


def _convert_to_greyscale(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        return convert_image_array(np.asarray(image).astype(np.uint16))
    if image.mode == "F":
        return convert_image_array(np.asarray(image))
    return np.asarray(_composite_on_white(image).convert("L"), np.float32) / np.float32(255)


def _composite_on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
