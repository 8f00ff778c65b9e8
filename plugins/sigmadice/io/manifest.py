"""Manifests: the digests of the files that sigmadice wrote, which tell those files from a user's own."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sigmadice.errors import InputError
from sigmadice.io.files import BEFORE_REPLACE, compute_file_digest
from sigmadice.io.versions import FORMAT_VERSIONS, read_versioned_json

STATE_DIRECTORY = ".sigmadice"


def format_foreign_file_error(path: Path) -> str:
    """Format the refusal to replace a file.

    Args:
        path: a file that sigmadice did not write, or that was edited.

    Returns:
        The error message.
    """
    return (
        f"{path}: already exists, and was edited or not written by sigmadice; "
        "move it, or choose another output directory"
    )


@dataclass
class Manifest:
    """A group of files under one directory. A digest is saved before its file appears, so a kill orphans no file.

    Attributes:
        root: the output directory.
        name: the file stem of the manifest in `root`/.sigmadice.
        files: for each POSIX path relative to `root`, the digests that its content may have.
        content: JSON data that is stored with the list of files.
    """

    root: Path
    name: str
    files: dict[str, list[str]] = field(default_factory=dict)
    content: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, root: Path, name: str) -> "Manifest":
        """Read a manifest.

        Args:
            root: the output directory.
            name: the manifest's file stem.

        Returns:
            The stored manifest, or an empty one if there is none.

        Raises:
            InputError: if the file is invalid, has a newer format, or lists a file outside `root`.
        """
        manifest = cls(root, name)
        if manifest.path.is_file():
            stored = read_versioned_json(manifest.path, "run")
            manifest.files = stored["files"]
            manifest.content = stored["content"]
            if any(Path(file).anchor or ".." in Path(file).parts for file in manifest.files):
                raise InputError(f"{manifest.path}: lists a file outside {root}")
        return manifest

    @property
    def path(self) -> Path:
        """The file that stores this manifest."""
        return self.root / STATE_DIRECTORY / f"{self.name}.json"

    def save(self) -> None:
        """Write the manifest atomically. Arrays in `content` become lists."""
        stored = {"format": FORMAT_VERSIONS["run"], "files": self.files, "content": self.content}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # `write_atomically` would call the hook of `track_writes`, which calls this method.
        temporary_path = self.path.with_suffix(f".{os.getpid()}.partial")
        temporary_path.write_text(json.dumps(stored, default=lambda array: array.tolist()), encoding="utf-8")
        temporary_path.replace(self.path)

    def is_intact(self, file: str) -> bool:
        """Test whether a file is as sigmadice wrote it.

        Args:
            file: a POSIX path relative to `root`.

        Returns:
            Whether it is listed, exists, and has a recorded digest.
        """
        path = self.root / file
        return file in self.files and path.is_file() and compute_file_digest(path) in self.files[file]

    def is_foreign(self, file: str) -> bool:
        """Test whether a path must not be replaced.

        Args:
            file: a POSIX path relative to `root`.

        Returns:
            Whether something exists there that is not an intact file of this manifest.
        """
        return os.path.lexists(self.root / file) and not self.is_intact(file)

    def check_replaceable(self, file: str) -> None:
        """Check that a file may be written.

        Args:
            file: a POSIX path relative to `root`.

        Raises:
            InputError: if `is_foreign(file)`.
        """
        if self.is_foreign(file):
            raise InputError(format_foreign_file_error(self.root / file))

    def add_files(self, sources: Mapping[str, Path]) -> None:
        """Move finished files into `root`, and save the manifest.

        Args:
            sources: for each path relative to `root`, the file to move there.

        Raises:
            InputError: if a destination is foreign. No file is moved then.
        """
        self._register(sources)
        for file, source in sources.items():
            (self.root / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, self.root / file)

    @contextmanager
    def track_writes(self) -> Iterator[None]:
        """List each file that this thread writes atomically under `root`, and never replace a foreign one."""
        root = self.root.resolve()
        outer_hook = BEFORE_REPLACE.get()

        def register(source: Path, destination: Path) -> None:
            if destination.is_relative_to(root):
                self._register({destination.relative_to(root).as_posix(): source})
            elif outer_hook:
                outer_hook(source, destination)

        token = BEFORE_REPLACE.set(register)
        try:
            yield
        finally:
            BEFORE_REPLACE.reset(token)

    def remove_file(self, file: str) -> None:
        """Delete a file if it is intact, and then its parent directories under `root` if they are empty.

        Args:
            file: a POSIX path relative to `root`.
        """
        if self.is_intact(file):
            (self.root / file).unlink()
            for parent in Path(file).parents[:-1]:
                directory = self.root / parent
                if not directory.is_symlink() and next(directory.iterdir(), None) is None:
                    directory.rmdir()

    def remove(self) -> None:
        """Delete the intact files, and then the manifest."""
        for file in self.files:
            self.remove_file(file)
        self.files = {}
        self.content = {}
        self.path.unlink(missing_ok=True)

    def _register(self, sources: Mapping[str, Path]) -> None:
        for file in sources:
            self.check_replaceable(file)
        for file, source in sources.items():
            # Until the rename, the file has its previous content.
            previous = [compute_file_digest(self.root / file)] if (self.root / file).is_file() else []
            self.files[file] = list(dict.fromkeys([*previous, compute_file_digest(source)]))
        self.save()
