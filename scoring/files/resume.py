"""An output file that can be taken up again, and the resume file that lies beside it."""

from __future__ import annotations

import json
import os
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from logprobe.scoring.errors import FileError, quoted

VERSION = 1
_SECONDS_BETWEEN_SAVES = 1.0
START_OVER = "Pass --overwrite to start over, or choose another --output."


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The first `size` bytes of the output, whose CRC-32 is `crc32`, hold `rows` whole rows."""

    rows: int = 0
    bad_rows: int = 0
    size: int = 0
    crc32: int = 0

    def after(self, data: bytes, *, rows: int, bad_rows: int) -> Progress:
        return Progress(
            rows=self.rows + rows,
            bad_rows=self.bad_rows + bad_rows,
            size=self.size + len(data),
            crc32=zlib.crc32(data, self.crc32),
        )


class Sink:
    """Counts what is written to a stream."""

    def __init__(self, file: BinaryIO, progress: Progress | None = None) -> None:
        self.progress = progress or Progress()
        self._file = file

    def write(self, data: bytes, *, rows: int = 1, bad_rows: int = 0) -> None:
        self._file.write(data)
        self._file.flush()
        # One assignment, so that an interrupt finds it either before the row or after it.
        self.progress = self.progress.after(data, rows=rows, bad_rows=bad_rows)


class _SavingSink(Sink):
    def __init__(
        self, file: BinaryIO, progress: Progress, path: Path, job: Mapping[str, Any]
    ) -> None:
        super().__init__(file, progress)
        self._path, self._job = path, job
        self._saved_at = time.monotonic()

    def write(self, data: bytes, *, rows: int = 1, bad_rows: int = 0) -> None:
        super().write(data, rows=rows, bad_rows=bad_rows)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        os.fsync(self._file.fileno())  # never promise rows that a power cut could take back
        draft = self._path.with_name(f"{self._path.name}.tmp")
        with draft.open("w", encoding="utf-8") as file:
            saved = {"version": VERSION, "job": self._job, "progress": asdict(self.progress)}
            file.write(json.dumps(saved, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        self._saved_at = time.monotonic()


def resume_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def saved_job(output: Path) -> Mapping[str, Any]:
    """The settings of the stopped run in `output`, if there is one."""
    return _load(resume_path(output))[0] if resume_path(output).exists() else {}


def saved_progress(output: Path, job: Mapping[str, Any], *, overwrite: bool) -> Progress:
    """How far `job` has come in `output`. Changes nothing, and refuses what would lose work.

    `job` is all that decides the output's content, as JSON values.
    """
    name = quoted(str(output), 200)
    if overwrite or not output.exists() or not output.stat().st_size:
        return Progress()
    if not resume_path(output).exists():
        raise FileError(f"{name} exists. {START_OVER}")
    begun, progress = _load(resume_path(output))
    asked = json.loads(json.dumps(job))
    changed = sorted(k for k in {*asked, *begun} if asked.get(k) != begun.get(k))
    if changed == ["--quotes"]:  # version 0.1.0 read every table as "double", and saved nothing
        flag = f"--quotes {begun.get('--quotes') or 'double'}"
        raise FileError(f"{name} was begun with {flag}: give that to go on. {START_OVER}")
    if changed:
        raise FileError(
            f"{name} was begun with another {quoted(changed[0])}, so it cannot be resumed. "
            + START_OVER
        )
    if replace(progress, rows=0, bad_rows=0) != _measure(output, progress.size):
        raise FileError(f"{name} has changed since its run was stopped. {START_OVER}")
    return progress


@contextmanager
def open_output(
    output: Path, job: Mapping[str, Any], *, overwrite: bool, keep: bool
) -> Iterator[Sink]:
    """Goes on where `job` stopped. The resume file stays unless the block ends normally.

    Without `keep`, so does `output`.
    """
    with output.open("ab") as file:
        _lock(file, output)
        progress = saved_progress(output, job, overwrite=overwrite)
        file.truncate(progress.size)  # rows after the last save are scored again
        sink = _SavingSink(file, progress, resume_path(output), job)
        sink.save()
        try:
            yield sink
        except BaseException:
            sink.save()
            raise
        os.fsync(file.fileno())
    if not keep:
        output.unlink(missing_ok=True)
    resume_path(output).unlink(missing_ok=True)  # last, so that a run that is killed leaves it


def _load(path: Path) -> tuple[dict[str, Any], Progress]:
    name = quoted(str(path), 200)
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != VERSION:
            raise FileError(f"{name} was written by another version of logprobe. {START_OVER}")
        progress = Progress(**saved["progress"])
        if not all(type(value) is int and value >= 0 for value in asdict(progress).values()):
            raise ValueError
        return dict(saved["job"]), progress
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{name} is damaged. {START_OVER}") from error


def _measure(output: Path, size: int) -> Progress:
    found = Progress()
    with output.open("rb") as file:
        while data := file.read(min(size - found.size, 1 << 20)):
            found = found.after(data, rows=0, bad_rows=0)
    return found


def _lock(file: BinaryIO, output: Path) -> None:
    """A second run would take the first one's resume file for that of a run that has stopped."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise FileError(f"Another run is writing {quoted(str(output), 200)}.") from error
        except OSError:  # some network file systems have no locks
            pass
