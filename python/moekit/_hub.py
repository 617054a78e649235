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
    index = snapshot / subfolder / _INDEX
    if not index.exists():
        return fetch("model.safetensors", *_ADAPTER)
    return fetch(*set(json.loads(index.read_bytes())["weight_map"].values()), *_ADAPTER)
