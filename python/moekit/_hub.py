"""Downloads the checkpoint that a Hugging Face model id names."""

import glob
import json
import os
import posixpath
import re
from pathlib import Path
from typing import Any

_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".gguf", ".safetensors", ".json")
_PART_NUMBER = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def is_model_id(path: object) -> bool:
    if not isinstance(path, str) or os.path.lexists(path):
        return False
    return bool(_MODEL_ID.fullmatch(path)) and not path.endswith(_FILE_ENDINGS)


def download(model_id: str, subfolder: str, filename: str | None, **keywords: Any) -> Path:
    """Returns the snapshot's folder. Repositories often hold the same weights in several forms,
    so only the files of one are fetched."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

    def fetch(*names: str) -> Path:
        escaped = (glob.escape(posixpath.join(subfolder, name)) for name in names)
        patterns = [_PART_NUMBER.sub(r"-?????\1", pattern) for pattern in escaped]
        return Path(snapshot_download(model_id, allow_patterns=patterns, **keywords))

    try:
        if filename is not None and filename.endswith(".gguf"):
            return fetch(filename)
        if filename is not None:
            raise ValueError(f"with a model id, filename must be a GGUF file, not {filename!r}")
        snapshot = fetch("config.json", _INDEX)
    except (RepositoryNotFoundError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{model_id} is not a path here, and it could not be downloaded from the Hub: {error}"
        ) from error
    if not (snapshot / subfolder / "config.json").exists():
        raise FileNotFoundError(
            f"{posixpath.join(model_id, subfolder)} has no config.json; name a GGUF file with "
            "filename=, or a folder with subfolder="
        )
    folder = snapshot / subfolder
    named = _named_weights(folder / "config.json")
    fetch(named or _SINGLE_FILE, *_ADAPTER)
    # The rest follows the library's own choice among the files of a folder.
    index = folder / (named if named and named.endswith(".json") else _INDEX)
    if not index.exists():
        return snapshot
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    one_file = named or _SINGLE_FILE
    if (
        one_file.endswith(".safetensors")
        and one_file not in shards
        and (folder / one_file).exists()
    ):
        return snapshot
    fetch(*shards)
    if any((folder / shard).exists() for shard in shards):
        return snapshot
    stale = glob.escape(posixpath.join(subfolder, "model")) + "*.safetensors"
    return Path(snapshot_download(model_id, allow_patterns=[stale], **keywords))


def _named_weights(config: Path) -> str | None:
    """The library refuses a config that cannot be read, with a better message."""
    try:
        name = json.loads(config.read_bytes()).get("transformers_weights")
    except (ValueError, AttributeError):
        return None
    return name if isinstance(name, str) else None
