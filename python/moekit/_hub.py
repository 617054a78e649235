"""Downloads the checkpoint that a Hugging Face model id names."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from ._library import ModelHandle, checked, encoded_path, library

Value = TypeVar("Value")

_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_OF_MODEL = re.compile(rf"({_MODEL_ID.pattern})/(.+\.gguf)")
_FILE_ENDINGS = (".gguf", ".safetensors", ".json")
_PART_NUMBER = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def is_model_id(path: object) -> bool:
    if not isinstance(path, str) or os.path.lexists(path):
        return False
    return bool(_MODEL_ID.fullmatch(path)) and not path.endswith(_FILE_ENDINGS)


def split_file(path: Any, filename: str | None) -> tuple[Any, str | None]:
    """Takes "owner/name/file.gguf" apart, unless "owner" is a folder here."""
    match = _FILE_OF_MODEL.fullmatch(path) if isinstance(path, str) and not filename else None
    if match is None or os.path.lexists(path.partition("/")[0]):
        return path, filename
    return match[1], match[2]


def is_split(filename: str) -> bool:
    return bool(_PART_NUMBER.search(filename)) and not filename.endswith("-of-00001.gguf")


def locate(path: Any, subfolder: str = "", filename: str | None = None, **keywords: Any) -> Any:
    """The path on disk of a checkpoint, after downloading it if `path` is a model id."""
    path, filename = split_file(path, filename)
    if is_model_id(path):
        path = download(path, subfolder, filename, **keywords)
    return os.path.join(path, *filter(None, (subfolder, filename)))


def download(model_id: str, subfolder: str, filename: str | None, **keywords: Any) -> Path:
    """Returns the snapshot's folder. Repositories often hold the same weights in several forms,
    so only the files of one are fetched."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

    def fetch(*patterns: str) -> Path:
        allowed = [posixpath.join(glob.escape(subfolder), pattern) for pattern in patterns]
        return Path(snapshot_download(model_id, allow_patterns=allowed, **keywords))

    try:
        if filename is not None and filename.endswith(".gguf"):
            return fetch(_PART_NUMBER.sub(r"-?????\1", glob.escape(filename)))
        if filename is not None:
            raise ValueError(f"with a model id, filename must be a GGUF file, not {filename!r}")
        snapshot = fetch("config.json", _INDEX)
    except (RepositoryNotFoundError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{model_id} is not a path here, and it could not be downloaded from the Hub: {error}"
        ) from error
    if not (snapshot / subfolder / "config.json").exists():
        raise FileNotFoundError(
            f"{posixpath.join(model_id, subfolder)} has no config.json; name one of its GGUF files "
            f"as {model_id}/FILE.gguf, or in Python give filename= or subfolder="
        )
    folder = snapshot / subfolder
    for patterns in _candidates(folder):
        fetch(*patterns)
        if not _lacks_files(folder):
            break
    return fetch(*_ADAPTER)


def _candidates(folder: Path) -> Iterator[list[str]]:
    """Patterns of the files that may hold the weights. Each is fetched before the next is made."""
    named = _key_of(folder / "config.json", "transformers_weights", str)
    yield [glob.escape(named or _SINGLE_FILE)]
    index = folder / (named if named.endswith(".json") else _INDEX)
    if shards := _key_of(index, "weight_map", dict):
        yield [glob.escape(str(name)) for name in set(shards.values())]
    yield ["model*.safetensors"]


def _lacks_files(folder: Path) -> bool:
    """The library chooses among a folder's files, so it says when the download is whole."""
    try:
        checked(library.moekit_model_open, encoded_path(folder), ModelHandle())
    except (OSError, ValueError) as error:  # the caller's own attempt will raise it
        return isinstance(error, OSError)
    return False


def _key_of(file: Path, key: str, kind: type[Value]) -> Value:
    """Empty if it cannot be read, which the library reports with a better message."""
    try:
        value = json.loads(file.read_bytes()).get(key)
    except (OSError, ValueError, AttributeError):
        return kind()
    return value if isinstance(value, kind) else kind()
