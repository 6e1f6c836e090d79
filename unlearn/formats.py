"""The versions of the stored JSON formats, and the one reader that checks them."""

import json
from pathlib import Path
from typing import Any

from unlearn.errors import InputError

FORMAT_VERSIONS = {"metrics.json": 1, "pair.json": 1, "run.json": 1, "erasures.json": 2}


def read_versioned_json(path: Path, format_name: str | None = None) -> dict[str, Any]:
    """Refuse a damaged file or a newer `format_version`. `format_name` defaults to the file name."""
    supported_version = FORMAT_VERSIONS[format_name or path.name]
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except ValueError:
        stored = None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: the file is damaged, or has no format_version. Restore it from a copy.")
    if version > supported_version:
        raise InputError(
            f"{path}: format_version is {version}, but this release reads up to {supported_version}. "
            "It was written by a newer version of unlearn: upgrade to read it."
        )
    return stored
