"""Download corpora by name, and say how to obtain those that can't be downloaded."""

import logging
from dataclasses import dataclass
from pathlib import Path

from emospike.errors import EmospikeError
from emospike.utils.cache import get_cache_directory
from emospike.utils.progress import report_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Archive:
    """A corpus's official archive: its `url`, its `checksum` as "algorithm:hex", and the licence `terms` to show."""

    url: str
    checksum: str
    terms: str


ARCHIVES = {
    "ravdess": Archive(
        "https://zenodo.org/records/1188976/files/Audio_Speech_Actors_01-24.zip",
        "md5:bc696df654c87fed845eb13823edef8a",
        "RAVDESS, by Livingstone and Russo (2018), is licensed CC BY-NC-SA 4.0: credit them; no commercial use.",
    ),
}
ACCESS_INSTRUCTIONS = {
    "ck+": "apply to Jeffrey Cohn's group at the University of Pittsburgh",
    "crema-d": "clone CheyneyComputerScience/CREMA-D from GitHub, with Git LFS",
    "emodb": "get it from its authors at TU Berlin, or from audEERING's republication",
    "enterface": "get it from the eNTERFACE'05 workshop's results page, under its terms",
    "fer2013": "get it from Kaggle's 2013 facial expression recognition challenge",
    "fer+": "its votes are in microsoft/FERPlus on GitHub, and its images are FER2013's",
    "jaffe": "request access on Zenodo from Lyons, Kamachi and Gyoba",
    "raf-db": "apply to its authors, Li, Deng and Du",
    "savee": "register with its authors at the University of Surrey",
    "see": "ask the authors of 'In the Blink of an Eye' (Zhang et al. 2023)",
    "tess": "get it from the University of Toronto's data repository",
}
CORPUS_NAMES = {*ARCHIVES, *ACCESS_INSTRUCTIONS}


class _ProgressBar:
    """The part of tqdm's interface that pooch calls."""

    total = 0
    byte_count = 0

    def update(self, size: int) -> None:
        self.byte_count += size
        report_progress("Downloading", min(self.byte_count, self.total), self.total)

    def reset(self) -> None:
        self.byte_count = 0

    def close(self) -> None:
        pass


def download(name: str, output_directory: Path | None = None) -> Path:
    """Return the path of the official archive of the corpus `name`, after verifying its checksum.

    It is downloaded to `output_directory`, or by default to the cache, unless it is already there.
    """
    import pooch

    name = name.lower()
    if name in ACCESS_INSTRUCTIONS:
        instructions = ACCESS_INSTRUCTIONS[name]
        raise EmospikeError(f"{name}: no such file or directory, and emospike can't download it; {instructions}")
    if name not in ARCHIVES:
        raise EmospikeError(f"{name}: not a corpus that emospike can download; it can download {', '.join(ARCHIVES)}")
    archive = ARCHIVES[name]
    log.warning(archive.terms)
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(progressbar=_ProgressBar(), chunk_size=2**20)
    target = (output_directory or get_cache_directory() / "downloads") / f"{name}.zip"
    if output_directory and target.exists() and not pooch.hashes.hash_matches(target, archive.checksum):
        raise EmospikeError(f"{target}: already exists, and is not the official archive")
    try:
        return Path(pooch.retrieve(archive.url, archive.checksum, target.name, target.parent, downloader=downloader))
    except ValueError:
        raise EmospikeError(f"{archive.url}: the download doesn't match its checksum; try again") from None
    except OSError as error:
        raise EmospikeError(f"{archive.url}: the download failed ({type(error).__name__})") from None
