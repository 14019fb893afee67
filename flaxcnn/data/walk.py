"""Which files in a folder or a zip are images, and how to read them."""

import abc
import contextlib
import errno
import functools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from flaxcnn.data.dataset import UnreadableImage
from flaxcnn.data.images import HEAD_BYTES, has_image_signature
from flaxcnn.data.listing import composed
from flaxcnn.errors import UserError

# The last line's formats cannot be decoded. They are listed so that they get reported.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"),
    *(".jxl", ".psd", ".svg", ".cr3", ".raf", ".orf", ".rw2"),
)
_JUNK = {"__macosx", "thumbs.db", "@eadir", "$recycle.bin", "system volume information"}
# These say nothing about the file, so it must not be left out as unreadable.
_MACHINE_ERRORS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE

# These mark a run or a sweep, whose plots are not photos even when it lies among them.
# Other programs use these names too, so each comes with its first key.
_OWN_RECORDS = {"run.json": b"format_version", "sweep.json": b"title"}
_UTF8_FLAG = 0x800


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _JUNK


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_image(name: str, read: Callable[[str, int], bytes]) -> bool:
    """By its suffix, or else by its first bytes."""
    try:
        return has_image_suffix(name) or has_image_signature(read(name, HEAD_BYTES))
    except UnreadableImage:
        return False


def _is_own_record(name: str, read: Callable[[str, int], bytes]) -> bool:
    key = _OWN_RECORDS.get(name.rpartition("/")[2])
    try:
        return bool(key and re.match(rb'\s*{\s*"%b"' % key, read(name, 64)))
    except UnreadableImage:
        return False


class Files(abc.ABC):
    """`Originals` whose keys are relative paths with forward slashes."""

    location: str

    def notes(self) -> list[str]:
        """What the user should know about how the names were read."""
        return []

    @abc.abstractmethod
    def names(self) -> Iterable[str]:
        """Every file that is not junk."""

    @abc.abstractmethod
    def read(self, name: str, size: int = -1) -> bytes: ...

    @abc.abstractmethod
    def size(self, name: str) -> int: ...

    @abc.abstractmethod
    def stamp(self, name: str) -> object: ...

    @functools.cached_property
    def all_names(self) -> list[str]:
        """Without those in flaxcnn's own runs and sweeps."""
        names = list(self.names())
        runs = tuple(n[: n.rfind("/") + 1] for n in names if _is_own_record(n, self.read))
        return [name for name in names if not name.startswith(runs)]

    def has(self, name: str) -> bool:
        return name in self._name_set

    @functools.cached_property
    def _name_set(self) -> frozenset[str]:
        return frozenset(self.all_names)

    def image_names(
        self,
    ) -> list[str]:
        images = (name for name in self.all_names if is_image(name, self.read))
        return sorted(images, key=lambda name: (composed(name), name))


class Folder(Files):
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self.location = str(self._path)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Folder, (self._path,)

    def names(self) -> Iterable[str]:
        return _walk("", (self._path,))

    def has(self, name: str) -> bool:
        """Without listing the folder, which may be large and hold much else."""
        return os.path.isfile(os.path.join(self.location, name))  # noqa: PTH113, PTH118

    def read(self, name: str, size: int = -1) -> bytes:
        try:
            with (self._path / name).open("rb") as file:
                return file.read(size)
        except OSError as error:
            _blame_machine(error, name, self.location)
            raise UnreadableImage(error.strerror) from error

    def size(self, name: str) -> int:
        try:
            return (self._path / name).stat().st_size
        except OSError:
            return 0

    def stamp(self, name: str) -> object:
        try:
            status = (self._path / name).stat()
        except OSError:
            return None
        # The change time also catches a copy that kept the size and the modification time.
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Zip(Files):
    """A `Folder` inside a zip, read in place."""

    def __init__(self, path: Path) -> None:
        self.location = str(path.resolve())
        try:
            self._archive = zipfile.ZipFile(path)
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is not a readable zip ({error}). Copy it again.") from error
        self._members = {_member_name(member): member for member in self._archive.infolist()}

    def notes(self) -> list[str]:
        if not (guessed := next(filter(self._is_in_code_page, self.names()), None)):
            return []
        return [
            "The zip does not say how its names are encoded. They are read as Western letters, "
            f"such as {guessed!r}. If that is wrong, unpack the zip where it was made, and "
            "use the folder."
        ]

    def _is_in_code_page(self, name: str) -> bool:
        """Windows writes names in its language's code page, and zipfile assumes the English one."""
        member = self._members[name]
        is_as_assumed = name == member_path(member.orig_filename)
        return is_as_assumed and not (name.isascii() or member.flag_bits & _UTF8_FLAG)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Zip, (Path(self.location),)

    def names(self) -> Iterable[str]:
        return (
            name
            for name, member in self._members.items()
            if not member.is_dir() and not any(map(is_junk, name.split("/")))
        )

    def read(self, name: str, size: int = -1) -> bytes:
        try:
            # Given no size, zipfile would inflate all of a member that understates its own.
            with self._archive.open(self._members[name]) as file:
                return file.read(size if size >= 0 else self.size(name) + 1)
        except Exception as error:  # Each decompressor has error types of its own.
            _blame_machine(error, name, self.location)
            encrypted = name in self._members and self._members[name].flag_bits & 1
            reason = "needs a password" if encrypted else f"cannot be unzipped ({error})"
            raise UnreadableImage(reason) from error

    def size(self, name: str) -> int:
        return self._members[name].file_size if name in self._members else 0

    def stamp(self, name: str) -> object:
        return self._members[name].file_size, self._members[name].CRC


def _blame_machine(error: Exception, name: str, location: str) -> None:
    if isinstance(error, OSError) and error.errno in _MACHINE_ERRORS:
        raise UserError(
            f"The system could not read {name} in {location}: {error.strerror}. Run the command "
            "again once that is mended."
        ) from error


def _walk(prefix: str, trail: tuple[Path, ...]) -> Iterator[str]:
    """The files below the last of `trail`, the real paths of the folders that led here."""
    read = Folder(trail[-1]).read
    try:
        entries = [entry for entry in os.scandir(trail[-1]) if not is_junk(entry.name)]
    except OSError as error:
        raise UserError(
            f"Cannot list {trail[-1]}: {error.strerror}. Fix its permissions or move it away."
        ) from error
    # A run's files come and go while it trains, so it is not even listed.
    if any(
        _is_own_record(entry.name, read)
        for entry in entries
        if entry.is_file(follow_symlinks=False)
    ):
        return
    for entry in entries:
        # A link is examined through Path, which answers False where DirEntry raises on a loop.
        target = Path(entry) if entry.is_symlink() else entry
        if target.is_dir():
            real = Path(entry).resolve()
            if not any(folder.is_relative_to(real) for folder in trail):
                yield from _walk(f"{prefix}{entry.name}/", (*trail, real))
        # A broken link stays, to be reported. A pipe or a device would block its reader.
        elif target.is_file() or not Path(entry).exists():
            yield prefix + entry.name


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    # macOS writes UTF-8 without the flag that says so, and zipfile then assumes code page 437.
    if not member.flag_bits & _UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return member_path(name)


def member_path(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))
