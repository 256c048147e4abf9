"""Read and write the JSON documents of a run directory. Each records its format version."""

import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from emospike.errors import EmospikeError
from emospike.utils.atomic import write_file

FORMAT = 2
RESULTS_FILE = "results.json"


def serialize_document(content: Mapping[str, Any]) -> str:
    """Return `content` as JSON text that starts with the current `format` and `emospike` versions."""
    header = {"format": FORMAT, "emospike": version("emospike")}
    document = {**header, **content}
    document.update(header)  # `content` may hold the versions of the file that it was read from
    return json.dumps(document, indent=1) + "\n"


def write_document(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` and the version header to `path` atomically."""
    write_file(path, serialize_document(content))


def read_document(path: Path) -> dict[str, Any]:
    """Read the document at `path`. Raise `EmospikeError` if it is missing, damaged or in a newer format."""
    try:
        document = json.loads(path.read_bytes())
        is_newer = document["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        raise EmospikeError(f"{path.parent}: not a finished run directory; it has no {path.name}") from None
    except (ValueError, KeyError, TypeError):
        raise EmospikeError(f"{path}: damaged; it is not the JSON that emospike wrote") from None
    if is_newer:
        raise EmospikeError(
            f"{path}: has format {document['format']}, newer than this emospike reads (up to {FORMAT}); "
            "upgrade emospike"
        )
    return document


def validate_document[Schema: BaseModel](schema: type[Schema], document: Mapping[str, Any], path: Path) -> Schema:
    """Return `document` as an instance of `schema`. An error names `path` and the first invalid key."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise EmospikeError(f"{path}: damaged at {location} ({first_error['msg']})") from None
