"""Keeping paths and the names of the user and the host out of a report."""

from __future__ import annotations

import getpass
import os
import re
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import cute
from cute.runtime import cache

_REST_OF_PATH = r"[^\s:'\",)]*"
_ANY_PATH = re.compile(rf"(?<![\w.>])(?:~\w*|\.\.?)?/(?=[\w.]){_REST_OF_PATH}")


def _folders() -> list[str]:
    """The folders that messages may name, longest first. Their names may have spaces."""
    known = [os.path.expanduser("~"), sys.prefix, tempfile.gettempdir(), str(cache.folder())]
    folders = {os.path.abspath(each) for each in known + sys.path} - {os.sep}
    return sorted(folders, key=len, reverse=True)


def _names() -> set[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        names.add(getpass.getuser())
    return names - {""}


def redacted(text: str) -> str:
    """`text` without its paths and names. A file of this package keeps its relative path."""
    text = text.replace(f"{Path(cute.__file__).parent}{os.sep}", f"cute{os.sep}")
    for folder in _folders():
        text = re.sub(rf"(?<![\w.]){re.escape(folder)}{_REST_OF_PATH}", "<path>", text)
    text = _ANY_PATH.sub("<path>", text)
    for name in sorted(_names(), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text)
    return text
