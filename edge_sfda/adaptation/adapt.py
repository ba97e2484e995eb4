"""The main job: adapt a detector to unlabelled frames."""

from dataclasses import asdict
from pathlib import Path

from edge_sfda.adaptation.gated import adapt_gated
from edge_sfda.adaptation.job import Outcome, Run, run_job
from edge_sfda.adaptation.recipes import Recipe, find_recipe
from edge_sfda.adaptation.ungated import adapt_ungated
from edge_sfda.data.frames import FrameFolder
from edge_sfda.detectors.model import load_model
from edge_sfda.detectors.spec import NO_OPTIONS, ModelOptions
from edge_sfda.device.select import select_device
from edge_sfda.progress import Progress, silent


def adapt(
    model: str | Path,
    images: str | Path,
    *,
    runs: str | Path = "runs",
    recipe: str | Recipe = "default",
    epochs: int | None = None,
    options: ModelOptions = NO_OPTIONS,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Run:
    """Adapt `model` to the frames under `images`, in a new run folder of the workspace `runs`."""
    chosen = find_recipe(recipe, epochs)
    frames = FrameFolder(Path(images))
    hardware = select_device(device)

    def work() -> Outcome:
        source = load_model(model, options)
        if chosen.gating:
            return adapt_gated(source, frames, chosen, chosen.gating, hardware, progress)
        return adapt_ungated(source, frames, chosen, hardware, progress)

    settings = {"recipe": recipe if isinstance(recipe, str) else "custom", **asdict(chosen)}
    return run_job("adapt", work, settings, frames, {"model": model}, Path(runs), hardware, seed)
