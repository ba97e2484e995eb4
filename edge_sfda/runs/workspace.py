"""One camera's workspace: a lock, numbered run folders, and the `latest` and `current` links."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from edge_sfda.errors import InputError, TryLaterError
from edge_sfda.files import DRAFTS, OWN_FOLDER_MARK, is_own_folder, make_own_folder, remove, sync

MODEL_STEM, DESCRIPTION_FILE = "model", "model.json"
RECORD_FILE, REPORT_FILE = "run.json", "report.html"
SAMPLE_FOLDER, HELD_OUT_FOLDER = FRAME_FOLDERS = "sample", "held-out"
CHECKPOINT_FILE, TEACHER_FILE = "checkpoint.pt", "teacher.pt"  # only while a run lasts
LOCK_FILE = ".lock"
# Three links, and the folder that holds the source model for a rollback.
LATEST, CURRENT, PINNED, SHIPPED = RESERVED_NAMES = "latest", "current", "pinned", "shipped"
REFERENCE_FOLDER = "reference"
DOOMED = ".doomed"


def model_of(run: Path) -> Path:
    """Its suffix is its family's. The built-in ones come first, since users add files of their own."""
    usual = [run / f"{MODEL_STEM}{suffix}" for suffix in (".pth", ".pt", "")]
    others = sorted(path for path in run.glob(f"{MODEL_STEM}.*") if path.suffix not in (".json", ".onnx", ".engine"))
    return next((path for path in (*usual, *others) if path.exists()), usual[0])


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
    def locked(self, name: str = LOCK_FILE, wait_seconds: float = 0.0) -> Iterator[None]:
        try:
            held = FileLock(self.root / name).acquire(timeout=wait_seconds)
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

    def unlink(self, name: str) -> None:
        if (self.root / name).is_symlink():
            (self.root / name).unlink()
            sync(self.root)

    def run_named(self, name: str | Path) -> Path:
        """From its number, a link's name or its path."""
        places = {(self.root / name).resolve(), Path(name).resolve()}
        runs = self.servable() if self.root.is_dir() else []
        for run in runs:
            if run.resolve() in places or run.name == str(name).zfill(len(run.name)):
                return run
        known = ", ".join(run.name for run in runs) or "none"
        raise InputError(f"{name} is not a finished run of {self.root}, which has {known}.")

    def latest_run(self) -> Path:
        if not (run := self.linked(LATEST)):
            raise InputError(f"{self.root} has no finished run. Run `edge-sfda adapt` first, or check --runs.")
        return run

    @contextmanager
    def holding_latest(self) -> Iterator[Path]:
        """Lock the workspace and yield the latest run, unless a newer one is unfinished."""
        self.require_runs()
        with self.locked():
            yield self.newest_run()

    def require_runs(self) -> None:
        """Call before taking a lock, which would create the folder."""
        if not self.root.is_dir():
            self.latest_run()

    def newest_run(self) -> Path:
        """The latest, unless a newer one is unfinished. Hold the lock."""
        run = self.latest_run()
        for entry in self._unfinished():
            raise TryLaterError(
                f"{entry} is newer than {run} and did not finish. Run its command again with --resume, "
                f"or delete {entry} to use {run}."
            )
        _remove_drafts(run)
        return run

    def finished(self) -> list[Path]:
        """Oldest first."""
        return [run for run in self._own() if _is_finished(run)]

    def servable(self) -> list[Path]:
        """The shipped model's folder, if there is one, and the finished runs."""
        return [run for run in [self.root / SHIPPED] if _is_finished(run)] + self.finished()

    def by_standing(self) -> list[Path]:
        """The finished runs: the current one, then the newest first."""
        current = (self.root / CURRENT).resolve().name
        return sorted(self.finished(), key=lambda run: (run.name != current, -int(run.name)))

    def remove(self, run: Path) -> None:
        """It is renamed first, so that a power cut leaves no part of a run that looks like one."""
        doomed = self.root / f".{run.name}{DOOMED}"
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(run.rename(doomed))

    def _sweep(self) -> None:
        """Clear away what killed runs left, and stopped runs that a later one has superseded."""
        for doomed in self.root.glob(f".*{DOOMED}"):
            shutil.rmtree(doomed)
        resumable = [run for run in self._unfinished() if (run / CHECKPOINT_FILE).exists()]
        for run in self._own():
            _remove_drafts(run)
            if run in resumable:
                continue
            if (run / RECORD_FILE).exists():
                for scratch in (CHECKPOINT_FILE, TEACHER_FILE):
                    (run / scratch).unlink(missing_ok=True)
            elif (run / CHECKPOINT_FILE).exists() or not model_of(run).exists():
                self.remove(run)

    def _unfinished(self) -> list[Path]:
        """Those that are newer than the latest."""
        latest = self.linked(LATEST)
        newer = [run for run in self._own() if not latest or int(run.name) > int(latest.name)]
        return [run for run in newer if not _is_finished(run)]

    def _own(self) -> list[Path]:
        return [entry for entry in self._numbered() if not entry.is_symlink() and _is_run(entry)]

    def _numbered(self) -> list[Path]:
        return sorted((entry for entry in self.root.iterdir() if entry.name.isdecimal()), key=lambda run: int(run.name))


def _is_run(folder: Path) -> bool:
    """The output of `predict` has our mark too, and may be named after a date."""
    if not is_own_folder(folder):
        return False
    names = {path.name for path in folder.iterdir() if not path.match(DRAFTS)}
    first_files = {OWN_FOLDER_MARK, LOCK_FILE, TEACHER_FILE, DESCRIPTION_FILE, *FRAME_FOLDERS}
    return names <= first_files or not names.isdisjoint({RECORD_FILE, CHECKPOINT_FILE, model_of(folder).name})


def _is_finished(run: Path) -> bool:
    return (run / RECORD_FILE).exists() and not (run / CHECKPOINT_FILE).exists()


def _remove_drafts(run: Path) -> None:
    for draft in run.glob(DRAFTS):
        remove(draft)
