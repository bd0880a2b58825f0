"""Finds and reads a model's config.json."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kvkeeper.config.limits import check_limit
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied

Model = str | os.PathLike[str] | Mapping[str, Any]

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Source(NamedTuple):
    origin: str
    """Where the weights are. Models that share a config differ in this."""
    values: Mapping[str, Any]


def read_model(model: Model, revision: str = "") -> Source:
    """A loaded config, a config file, a folder with one, or else a name on the Hub."""
    if isinstance(model, Mapping):
        return Source(str(model.get("_name_or_path", "")), model)
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        file = path / "config.json" if path.is_dir() else path
        return Source(str(file.parent.resolve()), _read_json(file))
    if not isinstance(model, str) or model.endswith(".json") or not _HUB_NAME.fullmatch(model):
        raise NotFound(f"there is no file or folder {str(model)!r}")
    file = _download(model, revision)
    # The Hub's cache names a snapshot's folder after its commit.
    return Source(f"{model}@{file.parent.name}", _read_json(file))


def _read_json(file: Path) -> Mapping[str, Any]:
    name = repr(str(file))
    try:
        check_limit(f"the size of {name}", file.stat().st_size, "MAX_MESSAGE_BYTES")
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise NotFound(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InvalidArgument(f"{name} must hold one JSON object, as a model's config.json does")
    return values


def _download(name: str, revision: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise FailedPrecondition(
            f"{name!r} is no file or folder, and names on the Hugging Face Hub need "
            "`pip install 'kvkeeper[hf]'`"
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision or None))
    except errors.GatedRepoError:
        raise PermissionDenied(
            f"{name!r} is gated: accept its terms on the Hugging Face Hub and set HF_TOKEN"
        ) from None
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise NotFound(
            f"{name!r} is no file or folder, and the Hugging Face Hub gave no config.json: {cause}"
        ) from None
