"""The manifest as a file: its version, its checksum, and the digests of the other files."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from cute.errors import ArgumentError

FORMAT_VERSION = 2
"""The format version that `save` writes. `load` opens it and every earlier one."""

_FORMAT = "opencute bundle"
_OPENING = f'{{\n "format": "{_FORMAT}"'.encode()
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")

Manifest = dict[str, Any]


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ArgumentError(
            f"a bundle cannot be named {name!r:.120}",
            fix="use up to 100 ASCII letters, digits and underscores, with a letter first.",
        )


def is_file_of(name: str, file: object) -> bool:
    """Whether `file` is a valid name for a file of the bundle.

    A valid name cannot escape the folder.
    """
    return isinstance(file, str) and bool(re.fullmatch(rf"{name}(\.[a-z0-9_]+)+", file))


def digest(contents: bytes) -> str:
    return sha256(contents).hexdigest()


def _checksum(manifest: Manifest) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return digest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def encode(description: Manifest, files: Mapping[str, bytes]) -> bytes:
    manifest = {"format": _FORMAT, "format_version": FORMAT_VERSION, **description}
    manifest["files"] = {file: digest(contents) for file, contents in files.items()}
    return json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1).encode() + b"\n"


def damaged(file: Path, problem: str) -> ArgumentError:
    return ArgumentError(
        f"the bundle is damaged: {file} {problem}",
        fix="copy all of its files again, or delete them and export it again.",
    )


def parse(contents: bytes) -> Manifest | None:
    try:
        manifest = json.loads(contents)
    except (ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == _FORMAT else None


def decode(contents: bytes, file: Path) -> Manifest:
    if not (manifest := parse(contents)):
        raise damaged(file, "is not a manifest of a bundle")
    version = manifest.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ArgumentError(
            f"{file} has the format version {version}, which is newer than {FORMAT_VERSION}",
            fix="upgrade opencute, or export the bundle with this version of it.",
        )
    if manifest.get("checksum") != _checksum(manifest):
        raise damaged(file, "does not match its checksum")
    if manifest["name"] != file.stem:
        raise ArgumentError(
            f"{file} is the manifest of the bundle {manifest['name']!r}",
            fix="restore its name, which its symbols have too; or export it under the new one.",
        )
    return manifest


def is_manifest(contents: bytes) -> bool:
    """Whether `save` wrote these contents, even if they have been damaged since."""
    return contents.startswith(_OPENING) or parse(contents) is not None


def listed_files(contents: bytes, name: str) -> dict[str, str] | None:
    """The digests in a manifest of any version; None if they cannot be read."""
    files = (parse(contents) or {}).get("files")
    if not isinstance(files, dict):
        return None
    return {file: known for file, known in files.items() if is_file_of(name, file)}
