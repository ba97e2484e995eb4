"""One camera's workspace: a lock, numbered run folders, and the `latest` and `current` links."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from edge_sfda.errors import InputError, TryLaterError
from edge_sfda.files import DRAFTS, is_own_folder, make_own_folder, sync

MODEL_FILE, RECORD_FILE, REPORT_FILE, SAMPLE_FOLDER = "model.pth", "run.json", "report.html", "sample"
CHECKPOINT_FILE, TEACHER_FILE = "checkpoint.pt", "teacher.pt"  # only while a run lasts
LOCK_FILE = ".lock"
LATEST, CURRENT = "latest", "current"
DOOMED = ".doomed"


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root

    @contextmanager
    def new_run(self, resumes: Callable[[Path], bool] = lambda run: False) -> Iterator[Path]:
        """Lock the workspace and yield an empty run folder, or the last stopped run's if `resumes` takes it.

        It becomes `latest` on success. On failure it is removed, unless it holds a checkpoint.
        """
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The workspace {self.root} is a file. Choose a folder with --runs.")
        self.linked(LATEST)  # fail now if it cannot be moved
        self.root.mkdir(parents=True, exist_ok=True)
        with self.locked():
            self._sweep()
            numbered, stopped = self._numbered(), self._unfinished()
            run = self.root / f"{int(numbered[-1].name) + 1 if numbered else 1:04d}"
            if stopped and (stopped[-1] / CHECKPOINT_FILE).exists() and resumes(stopped[-1]):
                run = stopped[-1]
            try:
                make_own_folder(run)
                yield run
            except BaseException:
                if not (run / CHECKPOINT_FILE).exists():
                    shutil.rmtree(run, ignore_errors=True)
                raise
            self.link(LATEST, run)
            self._sweep()

    @contextmanager
    def locked(self, name: str = LOCK_FILE) -> Iterator[None]:
        try:
            held = FileLock(self.root / name).acquire(timeout=0)
        except Timeout as error:
            raise TryLaterError(f"Another edge-sfda is working in {self.root}. Try again when it ends.") from error
        with held:
            yield

    def linked(self, name: str) -> Path | None:
        """The finished run that a link points to."""
        link = self.root / name
        if link.exists() and not link.is_symlink():
            raise InputError(f"{link} must be a link, but is not. Move it away, or choose other --runs.")
        return self.root / link.resolve().name if (link / RECORD_FILE).exists() else None

    def link(self, name: str, run: Path) -> None:
        draft = self.root / f".{name}"
        draft.unlink(missing_ok=True)
        draft.symlink_to(run.name)
        draft.replace(self.root / name)
        sync(self.root)

    def latest_run(self) -> Path:
        if not (run := self.linked(LATEST)):
            raise InputError(f"{self.root} has no finished run. Run `edge-sfda adapt` first, or check --runs.")
        return run

    @contextmanager
    def holding_latest(self) -> Iterator[Path]:
        """Lock the workspace and yield the latest run, unless a newer one is unfinished."""
        if not self.root.is_dir():
            self.latest_run()  # raises the right error, before the lock would create the folder
        with self.locked():
            run = self.latest_run()
            for entry in self._unfinished():
                raise TryLaterError(
                    f"{entry} is newer than {run} and did not finish. Run its command again with --resume, "
                    f"or delete {entry} to use {run}."
                )
            _remove_drafts(run)
            yield run

    def finished(self) -> list[Path]:
        """Oldest first."""
        return [run for run in self._own() if _is_finished(run)]

    def by_standing(self) -> list[Path]:
        """The finished runs: the current one, then the newest first."""
        current = (self.root / CURRENT).resolve().name
        return sorted(self.finished(), key=lambda run: (run.name != current, -int(run.name)))

    def remove(self, run: Path) -> None:
        """It is renamed first, so that a power cut leaves no part of a run that looks like one."""
        shutil.rmtree(run.rename(self.root / f".{run.name}{DOOMED}"))

    def _sweep(self) -> None:
        """Clear away what killed runs left, and stopped runs that a later one has superseded."""
        for doomed in self.root.glob(f".[0-9]*{DOOMED}"):
            shutil.rmtree(doomed)
        resumable = [run for run in self._unfinished() if (run / CHECKPOINT_FILE).exists()]
        for run in self._own():
            _remove_drafts(run)
            if run in resumable:
                continue
            if (run / RECORD_FILE).exists():
                for scratch in (CHECKPOINT_FILE, TEACHER_FILE):
                    (run / scratch).unlink(missing_ok=True)
            elif (run / CHECKPOINT_FILE).exists() or not (run / MODEL_FILE).exists():
                self.remove(run)

    def _unfinished(self) -> list[Path]:
        """Those that are newer than the latest."""
        latest = self.linked(LATEST)
        newer = [run for run in self._own() if not latest or int(run.name) > int(latest.name)]
        return [run for run in newer if not _is_finished(run)]

    def _own(self) -> list[Path]:
        return [entry for entry in self._numbered() if not entry.is_symlink() and is_own_folder(entry)]

    def _numbered(self) -> list[Path]:
        return sorted((entry for entry in self.root.iterdir() if entry.name.isdecimal()), key=lambda run: int(run.name))


def _is_finished(run: Path) -> bool:
    return (run / RECORD_FILE).exists() and not (run / CHECKPOINT_FILE).exists()


def _remove_drafts(run: Path) -> None:
    for draft in run.glob(DRAFTS):
        draft.unlink(missing_ok=True)
