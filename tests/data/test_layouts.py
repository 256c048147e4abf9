"""Load each layout from generated files that reproduce the irregularities of the real corpus."""

import json
import shutil
from itertools import product

import numpy as np
import pytest

import emospike
from emospike import EmospikeError
from media import write_sample_file

SEE_SEQUENCES = ["1_001_man_24_Master_normal_angry_45_take000", "2_007_woman_19_undergraduate_HDR_neutral_45_take001"]
SEE_FILES = [
    f"{kind}/{directory}/{name}/0000{frame}.jpg"
    for kind in ("event", "frame")
    for directory, name in zip(["angry", "neutraL"], SEE_SEQUENCES, strict=True)
    for frame in range(3)
]
SEE_SPLIT = json.dumps(
    {"database": {SEE_SEQUENCES[0]: {"subset": "training"}, SEE_SEQUENCES[1]: {"subset": "testing"}}}
)
FER_ROWS = [
    f"{code},{' '.join(map(str, np.arange(2304) % (200 + code)))},{usage}"
    for code, usage in [(0, "Training"), (6, "PublicTest")]
]
FER_PLUS_FILES = ["FER2013Train/fer0000000.png", "FER2013Test/fer0000001.png", "FER2013Valid/fer0000002.png"]
VOTE_COLUMNS = "neutral,happiness,surprise,sadness,anger,disgust,fear,contempt,unknown,NF"
VOTES = f"""Usage,Image name,{VOTE_COLUMNS}
Training,fer0000000.png,1,9,0,0,0,0,0,0,0,0
PrivateTest,fer0000001.png,3,0,0,0,0,0,0,4,3,0
PublicTest,fer0000002.png,0,0,0,0,0,0,0,0,0,10
"""
RAF_DB_FILES = [
    "Image/aligned/train_00001_aligned.jpg",
    "Image/aligned/test_0001_aligned.jpg",
    "Image/original/test_0001.jpg",
]
# The files (with their text, if they aren't media), the (label, subject) of each sample, and how many are skipped.
LAYOUTS = {
    "RAVDESS": (
        [
            "Actor_12/03-01-05-01-02-01-12.wav",
            "copy/Actor_12/03-01-05-01-02-01-12.wav",
            "Actor_01/03-01-02-01-02-01-01.WAV",
        ],
        [("anger", "12"), ("calm", "01")],
        1,
    ),
    "EmoDB": (
        ["wav/03a01Fa.wav", "wav/16b10Ab.flac", "wav/08a02Ec.wav"],
        [("disgust", "08"), ("fear", "16"), ("happiness", "03")],
        0,
    ),
    "CREMA-D": (
        [
            "AudioWAV/1001_DFA_ANG_XX.wav",
            "AudioMP3/1001_DFA_ANG_XX.mp3",
            ("AudioWAV/1002_IEO_SAD_HI.wav", "version https://git-lfs.github.com/spec/v1"),
        ],
        [("anger", "1001")],
        2,
    ),
    "eNTERFACE'05": (
        [
            "subject 11/anger/sentence 1/s12_an_1.avi",
            "subject 16/surprise/sentence 3/s16_su_3avi.avi",
            "subject 6/fear/s6_fe.avi",
        ],
        [("anger", "11"), ("surprise", "16")],
        1,
    ),
    "JAFFE": (["KA.AN1.39.tiff", "YM.SU3.60.tiff"], [("anger", "KA"), ("surprise", "YM")], 0),
    "CK+": (
        [
            *(
                f"cohn-kanade-images/S005/00{sequence}/S005_00{sequence}_0000000{frame}.png"
                for sequence in (1, 2)
                for frame in (1, 2)
            ),
            ("Emotion/S005/001/S005_001_00000002_emotion.txt", "   3.0000000e+00\n"),
        ],
        [("disgust", "S005")],
        1,
    ),
    "CK+ 48": (
        ["happy/S010_006_00000013.png", "contempt/S138_008_00000007.png"],
        [("contempt", "S138"), ("happiness", "S010")],
        0,
    ),
    "FER2013": (
        [("fer2013.csv", "\n".join(["emotion,pixels,Usage", FER_ROWS[0], "6.0" + FER_ROWS[1][1:], "9,1 2,Training"]))],
        [("anger", None), ("neutral", None)],
        1,
    ),
    "SEE": ([*SEE_FILES, ("emotion.json", SEE_SPLIT)], [("anger", "001"), ("neutral", "007")], 0),
    "SEE as its authors name it": (
        [*(name.replace("event/", "event_30/") for name in SEE_FILES), ("emotion_new_adjust2.json", SEE_SPLIT)],
        [("anger", "001"), ("neutral", "007")],
        0,
    ),
    "EmoDB 2.0": (["wav/03a01Fa.wav", "laryngo/03a01Fa.wav"], [("happiness", "03")], 1),
    "TESS": (
        [
            "OAF_Pleasant_surprise/OAF_back_ps.wav",
            "OAF_neutral/OA_bite_neutral.wav",
            "YAF_pleasant_surprised/YAF_back_ps.wav",
            "YAF_angry/YAF_back_angry.wav",
            "TESS again/YAF_angry/YAF_back_angry.wav",
        ],
        [("anger", "YAF"), ("neutral", "OAF"), ("surprise", "OAF"), ("surprise", "YAF")],
        1,
    ),
    "SAVEE": (
        ["AudioData/DC/sa01.wav", "AudioData/JE/su15.wav", "AudioVisualClip/JE/su15.avi", "AudioData/KL_a01.wav"],
        [("anger", "KL"), ("sadness", "DC"), ("surprise", "JE")],
        1,
    ),
    "RAVDESS and EmoDB": (
        ["one/03-01-05-01-02-01-03.wav", "two/03a01Fa.wav"],
        [("anger", "RAVDESS 03"), ("happiness", "EmoDB 03")],
        0,
    ),
    "FER+": (
        [*FER_PLUS_FILES, ("fer2013new.csv", VOTES)],
        [("contempt", None), ("happiness", None)],
        1,
    ),
    "FER+ with a label file in each directory": (
        [
            *FER_PLUS_FILES[:2],
            ("FER2013Train/label.csv", 'fer0000000.png,"(0, 0, 48, 48)",1,9,0,0,0,0,0,0,0,0'),
            ("FER2013Test/label.csv", 'fer0000001.png,"(0, 0, 48, 48)",0,0,0,6,0,0,0,0,4,0'),
        ],
        [("happiness", None), ("sadness", None)],
        0,
    ),
    "FER2013 from Kaggle": (
        [
            ("icml_face_data.csv", "\n".join(["emotion, pixels, Usage", *FER_ROWS])),
            ("train.csv", "emotion,pixels"),
            ("test.csv", "pixels"),
            ("example_submission.csv", "3"),
        ],
        [("anger", None), ("neutral", None)],
        3,
    ),
    "RAF-DB": (
        [*RAF_DB_FILES, ("EmoLabel/list_patition_label.txt", "train_00001.jpg 5\r\ntest_0001.jpg 1\r\n")],
        [("sadness", None), ("surprise", None)],
        1,
    ),
    "RAF-DB from Kaggle": (
        ["train/4/train_00001_aligned.jpg", "test/6/test_0001_aligned.jpg"],
        [("anger", None), ("happiness", None)],
        0,
    ),
    "RAVDESS in the user's classes": (
        ["bad/03-01-05-01-02-01-12.wav", "bad/03-01-04-01-02-01-11.wav", "good/03-01-03-01-02-01-12.wav"],
        [("bad", "11"), ("bad", "12"), ("good", "12")],
        0,
    ),
    "class folders with some of RAVDESS": (
        ["sad/03-01-05-01-02-01-12.wav", "happy/03-01-03-01-02-01-11.wav", "sad/mine.wav"],
        [("happiness", None), ("sadness", None), ("sadness", None)],
        0,
    ),
    "class folders": (["train/Angry/é 1.JPG", "test/tired/2.png", "stray.png"], [("anger", None), ("tired", None)], 1),
    "class folders by subject": (["ann/sad/1.ogg", "bo/happy/1.m4a"], [("happiness", None), ("sadness", None)], 0),
}


def write_files(root, files):
    """Write each of `files` below `root`, and return `root`. A file is a media file's name, or a (name, text) pair."""
    for file in files:
        name, text = (file, None) if isinstance(file, str) else file
        write_sample_file(root / name, text)
    return root


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_detected_with_its_labels_and_subjects(layout, is_zipped, tmp_path):
    files, expected_samples, skipped_count = LAYOUTS[layout]
    root = tmp_path / "données"
    write_files(root / "extra", [*files, (".DS_Store", "x"), ("__MACOSX/._a.png", "x"), ("README.txt", "x")])
    data = emospike.load_dataset(shutil.make_archive(root, "zip", root) if is_zipped else root)
    assert layout.startswith(data.layout)
    assert len(data.skipped) == skipped_count
    if layout.startswith(("SEE", "FER", "RAF")):
        assert "split" in data.table
    subjects = data.table.get("subject", [None] * len(data))
    assert sorted(zip(data.labels, subjects, strict=True)) == expected_samples


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (FER_PLUS_FILES, "fer2013new.csv"),
        (RAF_DB_FILES, "list_patition_label.txt"),
        (["P01/1.wav", "P02/1.wav"], "may be people"),
        (["ann/happy_1.wav", "ann/sad_1.wav", "bo/happy_1.wav", "bo/sad_1.wav"], "may be people"),
        ([f"{person}/{code}01.wav" for person in ("ann", "bo") for code in ("a", "h", "sa")], "may be people"),
        (["original/1.png", "aligned/1.png"], "parts or versions"),
        (["MyTrain/1.png", "MyTest/1.png"], "parts or versions"),
        (["ann/tired/1.png", "bo/awake/1.png"], "can't tell the class"),
    ],
)
def test_missing_labels_and_ambiguous_directories_are_errors(names, message, tmp_path):
    with pytest.raises(EmospikeError, match=message):
        emospike.load_dataset(write_files(tmp_path, names))


def test_classes_selects_the_directory_level(tmp_path):
    names = [f"{person}/{label}/{take}.png" for person, label, take in product("AB", ("up", "down"), (1, 2))]
    root = write_files(tmp_path, names)
    assert emospike.load_dataset(root, ["Up", "down"], subjects="none").classes == ["down", "up"]


def test_classes_selects_the_directories_or_the_labels_of_a_known_corpus(tmp_path):
    names = [
        f"{directory}/03-01-0{emotion}-0{intensity}-01-01-01.wav"
        for intensity, directory in ((1, "weak"), (2, "strong"))
        for emotion in (4, 5)
    ]
    root = write_files(tmp_path, names)
    with pytest.raises(EmospikeError, match="--classes strong,weak"):
        emospike.load_dataset(root)
    for classes in (["strong", "weak"], ["anger", "sadness"]):
        assert emospike.load_dataset(root, classes).classes == classes


def test_a_users_split_directories_divide_a_known_corpus(tmp_path):
    data = emospike.load_dataset(write_files(tmp_path, ["Test/03a01Fa.wav", "train_set/08a01Wa.wav"]))
    assert data.table[["label", "split"]].to_numpy().tolist() == [["happiness", "test"], ["anger", "train"]]


def test_ck_sequences_in_class_directories_give_their_peak_frames(tmp_path):
    sequences = {"happy/S005/001": "S005_001", "anger/S010_002": "S010_002"}
    names = [f"{directory}/{name}_0000000{frame}.png" for directory, name in sequences.items() for frame in (1, 2, 3)]
    table = emospike.load_dataset(write_files(tmp_path, names)).table
    assert [path.rpartition("/")[2] for path in table.path] == ["S010_002_00000003.png", "S005_001_00000003.png"]
    assert table.label.tolist() == ["anger", "happiness"]
    assert table.subject.tolist() == ["S010", "S005"]


def test_votes_relabel_the_images_beside_them(tmp_path):
    names = ["train/angry/1.jpg", "validation/sad/2.jpg", "train/sad/3.jpg"]
    archive = shutil.make_archive(tmp_path / "fer2013", "zip", write_files(tmp_path / "unpacked", names))
    lines = [f"{name},{line.split(',', 2)[2]}" for name, line in zip(names, VOTES.splitlines()[1:], strict=True)]
    data = emospike.load_dataset(write_sample_file(tmp_path / "votes.csv", "\n".join([f"path,{VOTE_COLUMNS}", *lines])))
    assert data.table[["label", "split"]].to_numpy().tolist() == [["happiness", "train"], ["contempt", "validation"]]
    assert "not a face" in data.skipped[0]["reason"]
    assert emospike.load_dataset(archive).classes == ["anger", "sadness"]


def test_votes_relabel_the_pixel_table_beside_them(tmp_path):
    write_sample_file(tmp_path / "fer2013.csv", "\n".join(["emotion,pixels,Usage", *FER_ROWS, FER_ROWS[0]]))
    assert emospike.load_dataset(write_sample_file(tmp_path / "fer2013new.csv", VOTES)).classes == [
        "contempt",
        "happiness",
    ]


def test_keras_arrays_keep_their_split(tmp_path):
    digits = np.random.default_rng(0).integers(0, 256, (12, 28, 28), np.uint8)
    np.savez(tmp_path / "d.npz", x_train=digits[:11], y_train=np.arange(11) % 2, x_test=digits[11:], y_test=[1])
    data = emospike.load_dataset(tmp_path / "d.npz")
    training = data.select(np.flatnonzero(data.table["split"] == "train"))
    assert (data.modality, len(data), training.labels[:3].tolist()) == ("arrays", 12, ["0", "1", "0"])
    np.testing.assert_array_equal(np.stack(training.samples), digits[:11])


def test_labels_have_one_spelling_and_missing_ones_are_reported(tmp_path):
    labels = [
        "Joy",
        "joy",
        "JOY ",
        "1",
        "1.0",
        "-1",
        "d\u00e9go\u00fbt",
        "de\u0301gou\u0302t",
        "NA",
        "#N/A",
        "nan",
        "?",
    ]
    lines = [f"{write_sample_file(tmp_path / f'{index}.png').name},{label}" for index, label in enumerate(labels)]
    data = emospike.load_dataset(write_sample_file(tmp_path / "m.csv", "\n".join(["path,label", *lines])))
    assert data.classes == ["-1", "1", "d\u00e9go\u00fbt", "joy"]
    assert len(data.with_classes(["Joy"])) == 3
    assert ["no label" in entry["reason"] for entry in data.skipped] == [True] * 4


@pytest.mark.parametrize(
    ("name", "counts"), [("ravdess", (1440, 24, 8)), ("emodb", (339, 10, 4)), ("london", (204, 102, 2))]
)
def test_real_corpora_have_the_expected_counts(real, name, counts, cli):
    report = cli("data", "inspect", real / name, "--json")
    assert (report["samples"], report["subjects"], len(report["classes"])) == counts
    assert len(report["duplicates"]) == (1 if name == "ravdess" else 0)
    assert not report["near_copies"]
