"""Zips and downloads."""

import hashlib
import http.server
import shutil
import threading
import zipfile
from functools import partial
from pathlib import Path

import pytest

import emospike
from emospike import EmospikeError
from emospike.data import download
from emospike.io import files
from media import write_sample_file


@pytest.fixture
def archive_path(tmp_path):
    image_path = write_sample_file(tmp_path / "a.png")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for member in ("anger/a.png", "../escaped/a.png"):
            archive.writestr(member, image_path.read_bytes())
    return tmp_path / "a.zip"


def test_a_zip_is_never_extracted(archive_path, tmp_path):
    assert len(emospike.load_dataset(archive_path)) == 1
    assert not (tmp_path.parent / "escaped").exists()


def test_a_zip_has_a_size_limit(archive_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ARCHIVE_BYTES", 10)
    with pytest.raises(EmospikeError, match="limit"):
        emospike.load_dataset(archive_path)


def test_a_download_is_checked_fetched_once_and_shows_its_terms(tmp_path, monkeypatch, caplog):
    write_sample_file(tmp_path / "corpus/Actor_01/03-01-02-01-02-01-01.wav")
    archive = Path(shutil.make_archive(tmp_path / "served", "zip", tmp_path / "corpus"))
    monkeypatch.setenv("EMOSPIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    checksum = hashlib.md5(archive.read_bytes()).hexdigest()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        create_archive = partial(
            download.Archive, f"http://127.0.0.1:{server.server_port}/served.zip", terms="Some terms."
        )
        monkeypatch.setitem(download.ARCHIVES, "ravdess", create_archive("md5:" + "0" * 32))
        with pytest.raises(EmospikeError, match="checksum"):
            emospike.load_dataset("ravdess")
        monkeypatch.setitem(download.ARCHIVES, "ravdess", create_archive(f"md5:{checksum}"))
        assert len(emospike.load_dataset("ravdess")) == 1
        assert "Some terms." in caplog.text
        server.shutdown()
    assert len(emospike.load_dataset("ravdess")) == 1
