import unicodedata
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike import EmospikeError
from emospike.data.loading import create_dataset
from emospike.data.subjects import match_people, unify_spellings
from media import write_sample_file

SPELLING_TRANSFORMS = [str, str.upper, " {} ".format, lambda name: unicodedata.normalize("NFD", name)]
NAMES = ["ann", "bo", "cy", "di", "ed"]


def write_corpus(root, pattern, names):
    """Write four files for each of `names`, at paths formatted from `pattern`, and return `root`."""
    for index, (name, label) in enumerate(product(names, ("sad", "happy") * 2)):
        write_sample_file(root / pattern.format(name=name, label=label, index=index))
    return root


@given(st.sampled_from(["", "p", "é"]), st.lists(st.integers(0, 120), min_size=1, max_size=8), st.randoms())
def test_ids_are_equal_however_they_are_spelled(prefix, numbers, random):
    templates = ["{}{}", "{}{:03}", "{}_{}" if prefix else "{}{}.0"]

    def spell_id(number):
        transform = random.choice(SPELLING_TRANSFORMS)
        return transform(random.choice(templates).format(prefix, number))

    first = [spell_id(number) for number in numbers]
    second = [spell_id(number) for number in numbers]
    assert len(set(unify_spellings(first + second))) == len(set(numbers))
    assert match_people(first, second[:1]).tolist() == [number == numbers[0] for number in numbers]


def test_different_ids_are_not_merged():
    names = ["1", "10", "11", "1_1", "1.1", "1.10", "M1", "F1"]
    assert len(set(unify_spellings(names))) == len(names) - 1


@pytest.mark.parametrize(
    ("pattern", "names", "subject_count", "person_count"),
    [
        ("{label}/{name}_{index}.png", ["P03", "P04", "p_4"], 0, 2),
        ("{label}/{label}-{name}-{index}.png", NAMES, 0, 5),
        ("{label}/{name}{index}.png", NAMES, 0, 5),
        ("{label}/{name}x{index}.png", ["P01", "P02", "P03"], 0, 3),
        ("{name}/{label}/{index}.png", NAMES, 0, 5),
        ("{name}/{label}/s{index}_x.png", NAMES, 0, 5),
        ("{label}/lab{index}/{name}_1.png", ["P01", "P02"], 0, 2),
        ("train/{name}/{label}/{index}.png", ["Speaker 1", "speaker_2"], 2, 2),
        ("{label}/{name}/{index}.png", ["day1", "day2"], 0, 0),
        ("{name}/{label}/{index}.png", ["original", "augmented"], 0, 0),
        ("{label}/{name}_{index}.png", ["IMG", "DSC"], 0, 0),
        ("{label}/{name}_{index}.png", ["Training", "PublicTest"], 0, 0),
        ("{label}/{label}_{index}{name}.png", ["1", "2"], 0, 0),
        ("{label}/noisy{index}_03-01-05-01-02-01-{name}.wav", ["01", "02", "03"], 3, 3),
    ],
)
def test_only_known_people_are_subjects_and_possible_ones_get_a_key(
    pattern, names, subject_count, person_count, tmp_path
):
    data = emospike.load_dataset(write_corpus(tmp_path, pattern, names))
    assert len(set(data.table.get("subject", ()))) == subject_count
    assert data.table["person"].nunique() == (person_count or len(data))
    assert bool(data.people_source) == bool(person_count)
    if person_count:
        assert match_people(data.table["person"], create_dataset(data.samples, data.modality).table["person"]).all()


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{name}/{label}/{index}.png", ["ann", "bo"]),
        ("{label}/study_{name}_{index}.png", ["01", "02"]),
        ("{label}/{name}_impro_F00{index}.png", ["Ses01F", "Ses02F"]),
        ("{name}/{label}/{index}.png", [*NAMES, f"late/{NAMES[0]}"]),
    ],
)
def test_a_field_that_may_not_name_people_is_reported_as_ambiguous(pattern, names, tmp_path):
    write_corpus(tmp_path, pattern, names)
    with pytest.raises(EmospikeError, match="--subjects none"):
        emospike.load_dataset(tmp_path)
    data = emospike.load_dataset(tmp_path, subjects="none")
    assert not data.has_people
    assert not create_dataset(data.samples, data.modality, labels=data.labels).has_people


@pytest.fixture
def named_corpus(tmp_path):
    return write_corpus(tmp_path / "d", "{label}/{name}_{index}.png", [*NAMES, "XY"])


def test_a_rule_names_the_subjects_and_unmatched_files_are_skipped(named_corpus):
    data = emospike.load_dataset(named_corpus, subjects=r"/([a-z]+)_")
    assert set(data.subjects) == set(NAMES)
    assert len(data.skipped) == 4


def test_subjects_none_disables_inference(named_corpus):
    assert not emospike.load_dataset(named_corpus, subjects="none").has_people


def test_inspect_lists_the_people_and_their_source(named_corpus, cli):
    assert "from file names" in cli("data", "inspect", "d")
    assert list(cli("data", "inspect", "d", "--json")["people"]) == ["XY", *NAMES]
    assert cli("data", "inspect", "d", "--subjects", r"(\w+)_", "--json")["people"] == dict.fromkeys(["XY", *NAMES], 4)


@pytest.mark.parametrize(
    ("rule", "message"), [("(", "not a regular expression"), ("nobody", "matches no path"), ("ann", "20 of 24")]
)
def test_an_unusable_rule_is_an_error(rule, message, named_corpus, monkeypatch):
    monkeypatch.chdir(named_corpus.parent)  # so that the rule can't match the temporary directory's name
    with pytest.raises(EmospikeError, match=message):
        emospike.load_dataset("d", subjects=rule)


def test_people_are_matched_between_datasets(tmp_path):
    def create_person_keys(*names):
        return create_dataset([write_sample_file(tmp_path / name) for name in names], "speech").table["person"]

    ravdess = create_person_keys("03-01-05-01-02-01-03.wav", "03-01-05-01-02-01-04.wav")
    assert match_people(ravdess, create_person_keys("03-01-01-01-01-01-04.wav")).tolist() == [False, True]
    assert not match_people(ravdess, create_person_keys("03a01Fa.wav")).any()
    assert match_people(ravdess, ["Actor_3"]).tolist() == [True, False]
    renamed = emospike.load_dataset(
        write_sample_file(tmp_path / "m.csv", "path,label,subject\n03-01-01-01-01-01-04.wav,sad,Zoe")
    )
    assert match_people(ravdess, renamed.table["person"]).tolist() == [False, True]
    assert match_people(["zoë", "ann"], renamed.table["person"]).tolist() == [True, False]
