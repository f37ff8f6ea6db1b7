"""Tuning results on disk, in the format that docs/tuning.md promises.

A result is one file, which appears whole by a rename. So processes need no locks: at worst two tune
the same thing, and the later one's result stays.
"""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from cute.autotune.report import DROPPED, Report, Trial, format_config
from cute.runtime.cache import write_atomically

VERSION = 1


class Key(NamedTuple):
    """All that a result depends on. `code` is a digest of the candidates and of their check."""

    function: str
    device: str
    problem: str
    code: str


def folder() -> Path:
    if chosen := os.environ.get("CUTE_TUNING_DIR"):
        return Path(os.path.expanduser(chosen))
    return platformdirs.user_data_path("opencute") / "tuning"


def file_of(key: Key) -> Path:
    return folder() / f"v{VERSION}" / f"{sha256(json.dumps(key).encode()).hexdigest()[:40]}.json"


def _trial(config: Mapping[str, Any], stored: Any) -> Trial:
    trial = Trial(config, stored["microseconds"], stored["dropped"], str(stored["reason"]))
    if trial.microseconds is None:
        is_sound = trial.dropped in DROPPED
    else:
        is_sound = trial.dropped is None and 0 <= trial.microseconds < math.inf
    if not is_sound:
        raise ValueError(f"{format_config(config)} is neither timed nor dropped")
    return trial


def load(key: Key, configs: Sequence[Mapping[str, Any]]) -> Report | None:
    file = file_of(key)
    try:
        stored = json.loads(file.read_bytes())
        if stored["version"] != VERSION or stored["key"] != key._asdict():
            raise ValueError("it has another version or key")
        trials = tuple(_trial(*pair) for pair in zip(configs, stored["trials"], strict=True))
        if all(each.dropped for each in trials):
            raise ValueError("it has no winner")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        warnings.warn(f"tuning again, as {file} cannot be read: {error!r}", stacklevel=1)
        return None
    return Report(key.device, trials)


def save(key: Key, report: Report) -> None:
    trials = [vars(each) | {"config": format_config(each.config)} for each in report.trials]
    text = json.dumps({"version": VERSION, "key": key._asdict(), "trials": trials}, indent=1)
    try:
        write_atomically(file_of(key), f"{text}\n".encode())
    except OSError as error:
        text = f"tuning results cannot be kept in {folder()}: {error.strerror}; set CUTE_TUNING_DIR"
        warnings.warn(text, stacklevel=1)
