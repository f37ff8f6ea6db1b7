"""A bundle's files in a folder, which other bundles and the user's files may share.

No system call replaces several files at once. So a new bundle is written to `.name.draft/`, which
one rename turns into `.name.new/`. From then on that is the bundle, and readers take it from there
until its files are all in place. The next writer finishes whatever a killed one left.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cute.errors import ArgumentError
from cute.export import manifest
from cute.export.manifest import Manifest


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Lock a folder, if its file system can.

    If it cannot, the digests still detect a mixed bundle.
    """
    with _opened(folder) as descriptor:
        with suppress(OSError):
            fcntl.flock(descriptor, mode)
        try:
            yield
        finally:
            with suppress(OSError):  # A child forked in the meantime would keep the lock.
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def _sync(folder: Path) -> None:
    with _opened(folder) as descriptor, suppress(OSError):
        os.fsync(descriptor)


def _write(file: Path, contents: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(contents)
        stream.flush()
        os.fsync(stream.fileno())


def _contents(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


class BundleStore:
    """The files of the bundle `name` in a folder. They need not exist yet."""

    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        manifest.check_name(name)
        if not isinstance(folder, str | os.PathLike) or "\0" in str(folder):
            raise ArgumentError(f"{folder!r:.100} is not a folder", fix="pass a str or a Path.")
        self.folder, self.name = Path(os.path.expanduser(folder)), name
        self._manifest = f"{name}.json"
        self._draft, self._new = (self.folder / f".{name}.{each}" for each in ("draft", "new"))

    def read(self) -> tuple[Manifest, dict[str, bytes]]:
        """The manifest, and the contents of each file that it lists, all checked."""
        try:
            with _locked(self.folder, fcntl.LOCK_SH):
                return self._read_from(self._new if self._new.is_dir() else self.folder)
        except OSError as error:
            raise ArgumentError(
                f"cannot read the bundle {self.name} in {self.folder}: {error}",
                fix="pass the folder and the name that it was saved with.",
            ) from None

    def _read_from(self, folder: Path) -> tuple[Manifest, dict[str, bytes]]:
        if (text := _contents(folder / self._manifest)) is None:
            raise FileNotFoundError(f"there is no {self._manifest}")
        described, files = manifest.decode(text, folder / self._manifest), {}
        for file, digest in (manifest.listed_files(text, self.name) or {}).items():
            if (contents := _contents(folder / file)) is None:
                raise manifest.damaged(folder / file, "is missing")
            if manifest.digest(contents) != digest:
                raise manifest.damaged(folder / file, "is not as it was exported")
            files[file] = contents
        return described, files

    def write(self, files: Mapping[str, bytes]) -> Path:
        """`files` includes the manifest, whose path this returns."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _locked(self.folder, fcntl.LOCK_EX):
                if (self._new / self._manifest).is_file():
                    self._publish()
                shutil.rmtree(self._new, ignore_errors=True)
                self._check_no_overwrite(files)
                with self._drafting():
                    for file, contents in files.items():
                        _write(self._draft / file, contents)
                    _sync(self._draft)
                    self._draft.rename(self._new)
                _sync(self.folder)
                self._publish()
        except OSError as error:
            raise ArgumentError(
                f"cannot write the bundle {self.name} to {self.folder}: {error}",
                fix="give a folder that can be written and has free space, and export again.",
            ) from None
        return self.folder / self._manifest

    @contextmanager
    def _drafting(self) -> Iterator[None]:
        shutil.rmtree(self._draft, ignore_errors=True)
        self._draft.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)

    def _check_no_overwrite(self, files: Mapping[str, bytes]) -> None:
        old = _contents(self.folder / self._manifest) or b""
        listed = manifest.listed_files(old, self.name)
        own = {self._manifest, *(listed or ())} if manifest.is_manifest(old) else set()
        foreign = [
            file
            for file, contents in files.items()
            if os.path.lexists(path := self.folder / file)
            and (path.is_dir() or (file not in own and _contents(path) != contents))
        ]
        if foreign:
            raise ArgumentError(
                f"exporting {self.name} would replace {', '.join(foreign)} in {self.folder}, "
                "which no manifest there lists",
                fix="move or delete them, or give another folder or name.",
            )

    def _publish(self) -> None:
        """Copy `.name.new/` into the folder. It is safe to run again after an interruption.

        The manifest and the header are removed first and restored last, so that no program pairs
        them with the code of another export.
        """
        metadata, old = [f"{self.name}.h", self._manifest], _contents(self.folder / self._manifest)
        files = sorted(each.name for each in self._new.iterdir() if each.name not in metadata)
        for file, digest in (manifest.listed_files(old or b"", self.name) or {}).items():
            left = None if file in files else _contents(self.folder / file)
            if left is not None and manifest.digest(left) == digest:
                (self.folder / file).unlink()
        with self._drafting():
            for file in (*files, *metadata):
                _write(self._draft / file, (self._new / file).read_bytes())
            for file in metadata:
                (self.folder / file).unlink(missing_ok=True)
            for file in (*files, *metadata):
                (self._draft / file).replace(self.folder / file)
            _sync(self.folder)
            self._new.replace(self._draft)
