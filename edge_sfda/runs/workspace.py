"""One camera's workspace: a lock, numbered run folders and the `latest` link."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from edge_sfda.errors import InputError, TryLaterError
from edge_sfda.files import is_own_folder, make_own_folder
from edge_sfda.runs.checkpoint import CHECKPOINT_FILE

MODEL_FILE, RECORD_FILE, SAMPLE_FOLDER = "model.pth", "run.json", "sample"
TEACHER_FILE = "teacher.pt"  # only while a run lasts


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._latest = root / "latest"

    @contextmanager
    def new_run(self, resumes: Callable[[Path], bool] = lambda run: False) -> Iterator[Path]:
        """Lock the workspace and yield an empty run folder, or the last stopped run's if `resumes` takes it.

        It becomes `latest` on success. On failure it is removed, unless it holds a checkpoint.
        """
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The workspace {self.root} is a file. Choose a folder with --runs.")
        if self._latest.exists() and not self._latest.is_symlink():
            raise InputError(f"{self._latest} must be a link, but is not. Move it away, or choose other --runs.")
        self.root.mkdir(parents=True, exist_ok=True)
        with self.locked():
            numbered = self._numbered()
            run = self.root / f"{int(numbered[-1].name) + 1 if numbered else 1:04d}"
            stopped = [entry for entry in numbered if is_own_folder(entry) and (entry / CHECKPOINT_FILE).exists()]
            if stopped and not (stopped[-1] / RECORD_FILE).exists() and resumes(stopped[-1]):
                run = stopped[-1]
            try:
                make_own_folder(run)
                yield run
            except BaseException:
                if not (run / CHECKPOINT_FILE).exists():
                    shutil.rmtree(run, ignore_errors=True)
                raise
            for entry in filter(is_own_folder, self._numbered()):  # this run supersedes any that stopped
                for scratch in (CHECKPOINT_FILE, TEACHER_FILE):
                    (entry / scratch).unlink(missing_ok=True)
            draft = self.root / ".latest"
            draft.unlink(missing_ok=True)
            draft.symlink_to(run.name)
            draft.replace(self._latest)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            held = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise TryLaterError(f"Another edge-sfda is working in {self.root}. Try again when it ends.") from error
        with held:
            yield

    def latest_run(self) -> Path:
        if not (self._latest / RECORD_FILE).exists():
            raise InputError(f"{self.root} has no finished run. Run `edge-sfda adapt` first, or check --runs.")
        return self.root / self._latest.resolve().name

    @contextmanager
    def holding_latest(self) -> Iterator[Path]:
        """Lock the workspace and yield the latest run, unless a newer one is unfinished."""
        if not self.root.is_dir():
            self.latest_run()  # raises the right error, before the lock would create the folder
        with self.locked():
            run = self.latest_run()
            for entry in self._numbered():
                if int(entry.name) > int(run.name) and is_own_folder(entry) and not (entry / RECORD_FILE).exists():
                    raise TryLaterError(
                        f"{entry} is newer than {run} and did not finish. Run `edge-sfda adapt` again with --resume, "
                        f"or delete {entry} to use {run}."
                    )
            yield run

    def _numbered(self) -> list[Path]:
        return sorted((entry for entry in self.root.iterdir() if entry.name.isdecimal()), key=lambda run: int(run.name))
