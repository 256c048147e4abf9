import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data as sample_images

import emospike
from emospike.data.samples import decode_sample
from emospike.encoders.faces import Despeckle, FaceCrop
from emospike.errors import NoDetectionError
from emospike.io.files import list_files
from emospike.io.images import convert_image_array, read_image, resize_image, to_uint8
from emospike.preprocessing.faces.alignment import FER2013_FRAMING
from emospike.preprocessing.faces.cascade import find_largest_face
from emospike.preprocessing.faces.detection import find_faces
from emospike.preprocessing.faces.geometry import ImagePyramid, Square, fit_square
from media import create_portrait, create_scene, write_lossless_video, write_sample_file

CROP = FaceCrop()
POINTS = st.complex_numbers(max_magnitude=500)


def compute_correlation(first, second):
    return np.corrcoef(first[8:-4, 10:-10].ravel(), second[8:-4, 10:-10].ravel())[0, 1]


def crop_face(pixels, encoder=CROP):
    return encoder(convert_image_array(pixels))


@given(POINTS, st.complex_numbers(min_magnitude=1, max_magnitude=500))
def test_fit_square_inverts_transform_points(centre, x_axis):
    unit_points = np.array([0.3 + 0.4j, 0.7 + 0.4j, 0.5 + 0.8j])
    assert fit_square(unit_points, Square(centre, x_axis).transform_points(unit_points)) == pytest.approx(
        (centre, x_axis), abs=1e-6
    )


@given(st.floats(60, 140), st.floats(60, 140), st.floats(8, 70), st.floats(-180, 180), st.booleans())
def test_resample_square_samples_the_transformed_points(x, y, size, tilt, high_quality):
    rows, columns = (np.mgrid[:200, :200] + 0.5) / 200
    square = Square(complex(x, y), size).rotate(tilt)
    centres = (np.arange(6) + 0.5) / 6
    expected = square.transform_points(centres + 1j * centres[:, None]) / 200
    np.testing.assert_allclose(
        ImagePyramid(columns).resample_square(square, 6, high_quality), expected.real, atol=0.002
    )
    np.testing.assert_allclose(ImagePyramid(rows).resample_square(square, 6, high_quality), expected.imag, atol=0.002)


@settings(max_examples=12)
@given(st.floats(-35, 35), st.integers(130, 300))
def test_a_rotated_face_is_detected_and_cropped_upright(tilt, size):
    (upright,) = find_faces(ImagePyramid(convert_image_array(create_portrait(size, 0))))
    (tilted,) = find_faces(ImagePyramid(convert_image_array(create_portrait(size, tilt))))
    assert tilted.square.angle - upright.square.angle == pytest.approx(tilt, abs=6)
    assert compute_correlation(crop_face(create_portrait(size, tilt)), crop_face(create_portrait())) > 0.8


def test_a_face_lit_from_one_side_is_found():
    (lit,) = CROP.iterate_crops(convert_image_array(create_portrait(light=1)))
    (shaded,) = CROP.iterate_crops(convert_image_array(create_portrait(light=0.1)))
    assert shaded.box == pytest.approx(lit.box, abs=10)


def test_every_face_of_a_group_is_found_and_the_largest_comes_first():
    placements = [(create_portrait(200), 10, 10), (create_portrait(110), 300, 250), (create_portrait(56), 650, 60)]
    image = convert_image_array(create_scene(*placements, shape=(400, 800)))
    crops = list(CROP.iterate_crops(image))
    centres = [(left + width / 2, top + height / 2) for left, top, width, height in (crop.box for crop in crops)]
    np.testing.assert_allclose(centres, [(x + len(face) / 2, y + len(face) / 2) for face, x, y in placements], atol=10)
    np.testing.assert_array_equal(crops[0].pixels, CROP(image))


def test_a_crop_is_invariant_to_exposure_and_background():
    original = convert_image_array(create_portrait())
    low_contrast = 0.3 + 0.25 * original
    low_contrast[:, :30] = 0
    low_contrast[:, -30:] = 1
    assert np.abs(CROP(low_contrast) - CROP(original))[12:42, 12:36].mean() < 0.03


@pytest.mark.parametrize("name", ["coffee", "chelsea", "rocket", "coins", "brick"])
def test_an_image_without_a_face_is_rejected(name):
    image = convert_image_array(getattr(sample_images, name)())
    for width, height in ((128, 85), (60, 40), (300, 200)):
        with pytest.raises(NoDetectionError, match="no face"):
            list(CROP.iterate_crops(resize_image(image, width, height)))


def test_a_face_thumbnail_is_one_whole_crop():
    assert [crop.box for crop in CROP.iterate_crops(crop_face(create_portrait()))] == [[0, 0, 48, 48]]


def test_a_thumbnail_without_a_face_is_rejected_in_prediction_but_accepted_in_a_corpus():
    bricks = resize_image(convert_image_array(sample_images.brick()), 48, 48)
    with pytest.raises(NoDetectionError):
        list(CROP.iterate_crops(bricks))
    np.testing.assert_array_equal(CROP(bricks), bricks)
    assert len(list(CROP.make_lenient().iterate_crops(bricks))) == 1


@pytest.mark.parametrize("size", [48, 150])
def test_crops_match_the_framing_and_intensity_of_a_cropped_corpus(size):
    pyramid = ImagePyramid(convert_image_array(create_portrait()))
    square = FER2013_FRAMING.compute_square(next(find_faces(pyramid)))
    loose = Square(square.centre, 1.2 * square.x_axis)
    corpus = [0.5 * pyramid.resample_square(loose.rotate(tilt), size, high_quality=True) for tilt in range(-6, 7)]
    fitted = CROP.adapt_to(corpus)
    expected = resize_image(corpus[6], 48, 48)
    assert np.abs(crop_face(create_portrait(), fitted) - expected).mean() < 0.05
    assert np.abs(crop_face(create_portrait()) - expected).mean() > 0.15
    # An image of the corpus's shape is accepted even if no face is detected in it.
    upside_down = corpus[0][::-1]
    np.testing.assert_array_equal(fitted(upside_down), resize_image(upside_down.copy(), 48, 48))


def test_uncropped_photographs_keep_the_default_framing():
    assert CROP.adapt_to([create_portrait(tilt=tilt) for tilt in range(9)]) == CROP


def test_align_rotates_a_cropped_face_upright():
    pyramid = ImagePyramid(convert_image_array(create_portrait()))
    tilted = 0.6 * pyramid.resample_square(
        FER2013_FRAMING.compute_square(next(find_faces(pyramid))).rotate(18), 48, high_quality=True
    )
    upright = crop_face(create_portrait())
    assert np.abs(FaceCrop(align=True)(tilted) - upright)[12:42, 12:36].mean() < 0.05
    assert compute_correlation(CROP(tilted), upright) < 0.6


def test_a_format_1_model_crops_with_the_cascade(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "saved/format1-svm-faces.zip", tmp_path)
    encoder = emospike.load(tmp_path).front_end_.steps["face-crop"]
    image = convert_image_array(create_portrait())
    np.testing.assert_array_equal(encoder(image), resize_image(find_largest_face(image).crop(image), 48, 48))
    pair = convert_image_array(create_scene((create_portrait(), 0, 0), (create_portrait(190), 205, 0)))
    first, second = encoder.iterate_crops(pair)
    np.testing.assert_array_equal(first.pixels, encoder(pair))
    assert abs(first.box[0] - second.box[0]) > 150


def test_missing_defaults_to_whole_if_the_detector_rejects_the_corpus():
    noise = list(np.random.default_rng(0).random((12, 48, 48), np.float32))
    assert CROP.adapt_to(noise).missing == "whole"
    assert FaceCrop(missing="refuse").adapt_to(noise).missing == "refuse"


@given(st.integers(0, 2**32 - 1), st.floats(0.05, 0.4))
def test_despeckle_removes_salt_and_pepper_noise(seed, probability):
    rng = np.random.default_rng(seed)
    noisy = np.where(rng.random((48, 48)) < probability, rng.integers(0, 2, (48, 48)), 0.5).astype(np.float32)
    assert np.abs(Despeckle()(noisy) - 0.5).mean() < 0.01


def test_the_key_frame_is_the_sustained_expression_and_not_a_blink(tmp_path):
    neutral = create_portrait()
    posed = neutral.copy()
    posed[122:132, 85:115] = 30
    blinking = neutral.copy()
    blinking[70:92, 65:135] = 90
    frames = [np.full_like(neutral, 150), *[neutral] * 5, blinking, *[posed] * 5, neutral]
    np.testing.assert_array_equal(
        to_uint8(decode_sample(write_lossless_video(tmp_path / "a.mkv", frames), "faces")), posed
    )
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(write_sample_file(tmp_path / f"frames/{index}.png"))
    np.testing.assert_array_equal(to_uint8(decode_sample(str(tmp_path / "frames"), "faces")), posed)


def test_a_face_model_learns_from_videos(demo, tmp_path, cli):
    table = demo("faces").table.groupby(["subject", "label"]).head(1)
    for subject, rows in table.groupby("subject"):
        faces = {row.label: to_uint8(read_image(row.path)) for row in rows.itertuples()}
        for label in ("anger", "surprise"):
            frames = [faces["neutral"]] * 5 + [faces[label]] * 4
            write_lossless_video(tmp_path / f"videos/{label}/speaker_{subject}/take.mkv", frames)
    assert "--modality faces" in cli("train", "videos", "--model", "svm", fails=True)
    (result,) = cli("train", "videos", "--modality", "faces", "--model", "svm", "--out", "run", "--json")["results"]
    assert result["uar"] == 1
    assert result["protocol"] == "subjects"
    predictions = cli("predict", "run", "videos/anger", "--json")["predictions"]
    assert {prediction["label"] for prediction in predictions} == {"anger"}


def test_a_face_model_uses_the_video_of_a_ravdess_recording(tmp_path):
    write_sample_file(tmp_path / "03-01-05-01-01-01-01.wav")
    video = write_lossless_video(tmp_path / "02-01-05-01-01-01-01.mkv", [create_portrait(48)] * 3)
    assert emospike.load_dataset(tmp_path, modality="faces").samples.tolist() == [video]


def test_real_faces_are_rarely_refused(real):
    def is_refused(image):
        try:
            return not list(CROP.iterate_crops(image))
        except NoDetectionError:
            return True

    cropped = [path for path in list_files(real / "fer2013.zip") if "/validation/" in path]
    assert np.mean([is_refused(read_image(path)) for path in cropped]) < 0.01
    portraits = [Image.open(path).convert("L").resize((200, 200)) for path in sorted(real.glob("london/*/*.jpg"))[::10]]
    tilted = [image.rotate(35 * (-1) ** index, fillcolor=220) for index, image in enumerate(portraits)]
    assert np.mean([is_refused(convert_image_array(np.asarray(image))) for image in tilted]) <= 0.1
