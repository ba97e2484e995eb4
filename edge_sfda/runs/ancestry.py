"""Which run was made from which. Files are known by their hashes, because links such as `latest` move."""

from contextlib import suppress
from pathlib import Path

from edge_sfda.errors import InputError
from edge_sfda.files import sha256
from edge_sfda.runs.record import Summary, read_summary
from edge_sfda.runs.workspace import RESERVED_NAMES, Workspace, model_of


class Ancestry:
    def __init__(self, workspace: Workspace) -> None:
        self.summaries: dict[Path, Summary] = {}  # oldest first, without those whose record is damaged
        for run in workspace.servable():
            with suppress(InputError):
                self.summaries[run] = read_summary(run)
        self._runs = workspace.finished()

    def parent(self, run: Path) -> Path | None:
        """The earlier run whose model this one started from."""
        if run not in self.summaries or run not in self._runs:
            return None
        summary, earlier = self.summaries[run], self._runs[: self._runs.index(run)]
        [source] = summary.absolute_paths.get("model") or [summary.inputs.get("model", "")]
        through_link = Path(source).parent.name in RESERVED_NAMES
        name, wanted = Path(source).resolve().parent.name, summary.inputs.get("model_sha256")
        possible = [each for each in reversed(earlier) if through_link or each.name == name]
        return next((each for each in possible if wanted in (None, _model_hash(each))), None)

    def first_adaptation(self, run: Path) -> Path:
        """Of the chain of `adapt` runs that ends with this one."""
        while (parent := self.parent(run)) in self.summaries and self.summaries[parent].command != "train":
            run = parent
        return run

    def source(self, run: Path) -> str | None:
        """Tells the model that the chain began with from any other. None where a damaged record hides it."""
        if run not in self.summaries:
            return None
        if self.summaries[run].command == "train":
            return _model_hash(run)
        inputs = self.summaries[self.first_adaptation(run)].inputs
        return inputs.get("model_sha256") or inputs.get("model")


def _model_hash(run: Path) -> str | None:
    return sha256(model) if (model := model_of(run)).exists() else None
