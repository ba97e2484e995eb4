"""The main job: adapt a detector to unlabelled frames."""

from dataclasses import asdict
from pathlib import Path

from edge_sfda.adaptation.job import Outcome, Run, run_job
from edge_sfda.adaptation.loop import fit
from edge_sfda.adaptation.mean_teacher import MeanTeacher
from edge_sfda.adaptation.recipes import find_recipe
from edge_sfda.data.frames import FrameFolder, spread
from edge_sfda.detectors.model import Model, load_model
from edge_sfda.detectors.spec import NO_OPTIONS, ModelOptions
from edge_sfda.device.select import select_device
from edge_sfda.errors import InputError
from edge_sfda.progress import Progress, silent

SURVEY_FRAMES = 24


def adapt(
    model: str | Path,
    images: str | Path,
    *,
    runs: str | Path = "runs",
    recipe: str = "default",
    epochs: int | None = None,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Run:
    """Adapt `model` to the frames under `images`, in a new run folder of the workspace `runs`."""
    settings = find_recipe(recipe, epochs)
    frames = FrameFolder(Path(images))
    hardware = select_device(device)

    def work() -> Outcome:
        objective = MeanTeacher(load_model(model, options), frames, settings, hardware)
        return _ungated(objective, {"recipe": recipe, **asdict(settings)}, progress)

    return run_job("adapt", work, frames, {"model": model}, Path(runs), hardware, seed)


def _ungated(objective: MeanTeacher, settings: dict[str, object], progress: Progress) -> Outcome:
    frames, recipe = objective.frames, objective.recipe

    def confident_per_frame() -> float:
        counts = [len(each.target.boxes) for each in objective.labelled(spread(frames.paths, SURVEY_FRAMES))]
        return sum(counts) / max(1, len(counts))

    before = confident_per_frame()
    if not before and not any(len(each.target.boxes) for each in objective.labelled(frames.paths)):
        raise InputError(
            f"The model finds nothing with a score above {recipe.threshold} in any frame of {frames.folder}, "
            "so it would only learn to see nothing. Check the frames, --arch and --min-size."
        )
    history = fit(objective, recipe.schedule, progress)
    after = confident_per_frame()
    reasons = [
        "This recipe ships its last teacher, without checking that it beats the source model.",
        f"Detections above {recipe.threshold} went from {before:.2f} to {after:.2f} per frame.",
    ]
    adapted = Model(objective.teacher.spec, objective.teacher.weights())
    return Outcome(adapted, "ungated", reasons, history, settings)
