"""The commands. Each is one call of a public function, imported late so that --help stays quick."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import edge_sfda
from edge_sfda.device.sensors import HOTTEST
from edge_sfda.durations import parse_duration
from edge_sfda.runs import KEPT_RUNS, REFERENCE_DAYS
from edge_sfda_cli import options as o
from edge_sfda_cli import summaries
from edge_sfda_cli.summaries import Report
from edge_sfda_cli.terminal import terminal

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("edge-sfda"))
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Repair an object detector on the device, from unlabelled frames.

    Every option can come from a variable: EDGE_SFDA_MEMORY_BUDGET for --memory-budget, and so on.
    """


@app.command()
def adapt(
    model: o.Model,
    images: o.Images,
    more_images: o.MoreImages = None,
    recipe: Annotated[str, Option(metavar="default|paper|mean-teacher", help="How to adapt.")] = "default",
    epochs: o.Epochs = None,
    memory_budget: o.MemoryBudget = None,
    time_budget: Annotated[str | None, Option(metavar="TIME", help="End within this time, such as 10m.")] = None,
    duty_cycle: Annotated[float, Option(metavar="SHARE", help="Work for only this share of the time.")] = 1.0,
    max_temperature: Annotated[float, Option(metavar="CELSIUS", help="Pause when the device is this hot.")] = HOTTEST,
    reference_days: Annotated[
        float, Option(metavar="DAYS", help="How long to remember each condition's frames. 0 keeps none.")
    ] = REFERENCE_DAYS,
    checkpoint_every: o.CheckpointEvery = None,
    resume: o.Resume = False,
    runs: o.Runs = o.DEFAULT_RUNS,
    arch: o.Arch = None,
    classes: o.Classes = None,
    min_size: o.MinSize = None,
    max_size: o.MaxSize = None,
    pixel_range: o.PixelRange = None,
    device: o.Device = "auto",
    seed: o.Seed = 0,
    json: o.Json = False,
) -> Report:
    """Adapt a detector to unlabelled frames."""
    ends = time_budget and time.monotonic() + parse_duration(time_budget, "--time-budget")
    options = o.model_options(arch, classes, min_size, max_size, pixel_range)
    job = edge_sfda.adapt  # importing torch takes seconds, which count
    with terminal() as progress:
        run = job(
            model,
            images + (more_images or []),
            runs=runs,
            recipe=recipe,
            epochs=epochs,
            memory_budget=memory_budget,
            time_budget=max(ends - time.monotonic(), 1e-3) if ends else None,
            duty_cycle=duty_cycle,
            max_temperature=max_temperature,
            reference_days=reference_days,
            resume=resume,
            checkpoint_every=checkpoint_every,
            options=options,
            device=device,
            seed=seed,
            progress=progress,
        )
    return summaries.of_run(run)


@app.command()
def export(
    context: typer.Context,
    trt: Annotated[bool, Option("--trt", help="Also build a TensorRT engine.")] = False,
    precision: Annotated[
        str | None, Option(metavar="fp32|fp16|int8", help="Default: fp32, and fp16 for an engine where that passes.")
    ] = None,
    proposals: Annotated[
        str | None, Option(metavar="N|fit", help="Regions to examine per frame. Default: as many as the model does.")
    ] = None,
    layout: Annotated[str, Option(metavar="plain|triton", help="triton also writes a model repository.")] = "plain",
    memory_budget: o.MemoryBudget = None,
    model: o.OptionalModel = None,
    images: o.OptionalImages = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where to write. Default: the run's folder.")] = None,
    runs: o.Runs = o.DEFAULT_RUNS,
    arch: o.Arch = None,
    classes: o.Classes = None,
    min_size: o.MinSize = None,
    max_size: o.MaxSize = None,
    pixel_range: o.PixelRange = None,
    device: o.Device = "auto",
    json: o.Json = False,
) -> Report:
    """Export the latest run, or --model, to ONNX and TensorRT."""
    import edge_sfda_export

    # One environment serves adapt and export, and its model and frames were meant for adapt.
    if out is None and o.is_from_variable(context, "model"):
        model, images = None, None if o.is_from_variable(context, "images") else images
    options = o.model_options(arch, classes, min_size, max_size, pixel_range)
    with terminal() as progress:
        done = edge_sfda_export.export(
            model,
            images,
            out,
            runs=runs,
            trt=trt,
            precision=precision,
            proposals=int(proposals) if proposals and proposals.isdecimal() else proposals,
            layout=layout,
            memory_budget=memory_budget,
            options=options,
            device=device,
            progress=progress,
        )
    return summaries.of_export(done)


@app.command()
def bench(
    models: Annotated[
        list[str] | None, Argument(help="Models, .onnx or .engine files. Default: the latest run's.")
    ] = None,
    images: o.OptionalImages = None,
    calls: Annotated[int, Option(min=1, help="Timed calls per model.")] = 100,
    runs: o.Runs = o.DEFAULT_RUNS,
    arch: o.Arch = None,
    min_size: o.MinSize = None,
    max_size: o.MaxSize = None,
    pixel_range: o.PixelRange = None,
    device: o.Device = "auto",
    json: o.Json = False,
) -> Report:
    """Time models side by side."""
    import edge_sfda_export

    options = o.model_options(arch, None, min_size, max_size, pixel_range)
    with terminal() as progress:
        rows = edge_sfda_export.bench(
            models or (), images, runs=runs, calls=calls, options=options, device=device, progress=progress
        )
    return summaries.of_latencies(rows)


@app.command("eval")
def evaluate(
    model: o.AnyModel,
    images: o.LabelledImages,
    labels: o.Labels,
    arch: o.Arch = None,
    classes: o.Classes = None,
    min_size: o.MinSize = None,
    max_size: o.MaxSize = None,
    pixel_range: o.PixelRange = None,
    device: o.Device = "auto",
    json: o.Json = False,
) -> Report:
    """Score a model against labelled frames."""
    import edge_sfda_export

    options = o.model_options(arch, classes, min_size, max_size, pixel_range)
    with terminal() as progress:
        scores = edge_sfda_export.evaluate(model, images, labels, options=options, device=device, progress=progress)
    return summaries.of_scores(scores)


@app.command()
def predict(
    model: o.AnyModel,
    images: o.Images,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the pictures and detections.json.")],
    more_images: o.MoreImages = None,
    draw_above: Annotated[float, Option(min=0, max=1, help="Draw the boxes that score above this.")] = 0.5,
    arch: o.Arch = None,
    classes: o.Classes = None,
    min_size: o.MinSize = None,
    max_size: o.MaxSize = None,
    pixel_range: o.PixelRange = None,
    device: o.Device = "auto",
    json: o.Json = False,
) -> Report:
    """Draw and list what a model finds."""
    import edge_sfda_export

    options = o.model_options(arch, classes, min_size, max_size, pixel_range)
    with terminal() as progress:
        done = edge_sfda_export.predict(
            model,
            images + (more_images or []),
            out,
            draw_above=draw_above,
            options=options,
            device=device,
            progress=progress,
        )
    return summaries.of_predictions(done)


@app.command()
def train(
    images: o.LabelledImages,
    labels: o.Labels,
    model: o.OptionalModel = None,
    backbone: Annotated[
        str | None, Option(metavar="imagenet|FILE", help="Start a new model from these backbone weights.")
    ] = None,
    method: Annotated[str, Option(metavar="supervised|sigma", help="sigma also uses --target-images.")] = "supervised",
    target_images: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Unlabelled frames or videos from the new camera.")
    ] = None,
    matching: Annotated[
        str | None, Option(metavar="single|bce|mse", help="SIGMA's matching: single (the default) or multiple.")
    ] = None,
    node_weight: Annotated[float | None, Option(help="SIGMA's lambda 1, on node classification.")] = None,
    matching_weight: Annotated[float | None, Option(help="SIGMA's lambda 2, on matching.")] = None,
    epochs: o.Epochs = None,
    batch_size: Annotated[int | None, Option(min=1, help="Labelled images per step, over all processes.")] = None,
    memory_budget: o.MemoryBudget = None,
    checkpoint_every: o.CheckpointEvery = None,
    resume: o.Resume = False,
    runs: o.Runs = o.DEFAULT_RUNS,
    arch: o.Arch = None,
    classes: o.Classes = None,
    min_size: o.MinSize = None,
    max_size: o.MaxSize = None,
    pixel_range: o.PixelRange = None,
    device: o.Device = "auto",
    seed: o.Seed = 0,
    json: o.Json = False,
) -> Report:
    """Train on labelled frames, from --model, from --backbone or from scratch."""
    options = o.model_options(arch, classes, min_size, max_size, pixel_range)
    stated = {"matching": matching, "node_weight": node_weight, "matching_weight": matching_weight}
    given: dict[str, Any] = {name: value for name, value in stated.items() if value is not None}
    with terminal() as progress:
        run = edge_sfda.train(
            images,
            labels,
            model=model,
            backbone=backbone,
            method=method,
            target_images=target_images,
            sigma=edge_sfda.SigmaSettings(**given) if given else None,
            runs=runs,
            epochs=epochs,
            batch_size=batch_size,
            memory_budget=memory_budget,
            resume=resume,
            checkpoint_every=checkpoint_every,
            options=options,
            device=device,
            seed=seed,
            progress=progress,
        )
    return summaries.of_run(run)


@app.command()
def promote(
    run: Annotated[str | None, Argument(help="A run to serve and pin, such as 0003. Default: the latest.")] = None,
    unpin: Annotated[bool, Option("--unpin", help="Let go of the pin, and consider the latest run again.")] = False,
    force: Annotated[bool, Option("--force", help="Promote a run that is worse or unchecked, if it is whole.")] = False,
    keep: Annotated[int, Option(min=1, help="Remove old runs beyond this many.")] = KEPT_RUNS,
    memory_budget: o.MemoryBudget = None,
    runs: o.Runs = o.DEFAULT_RUNS,
    device: o.Device = "auto",
    json: o.Json = False,
) -> Report:
    """Point the `current` link at the latest run if it has earned that, or pin a chosen one."""
    import edge_sfda_export

    with terminal() as progress:
        switch = edge_sfda_export.promote(
            runs,
            run=run,
            unpin=unpin,
            force=force,
            keep=keep,
            memory_budget=memory_budget,
            device=device,
            progress=progress,
        )
    return summaries.of_switch(switch)


@app.command()
def rollback(runs: o.Runs = o.DEFAULT_RUNS, json: o.Json = False) -> Report:
    """Point the `current` link back at the run before, and pin it."""
    return summaries.of_switch(edge_sfda.rollback(runs))


@app.command()
def doctor(runs: o.Runs = o.DEFAULT_RUNS, device: o.Device = "auto", json: o.Json = False) -> Report:
    """Check this device, and say how to fix each fault."""
    return summaries.of_diagnosis(edge_sfda.doctor(runs, device))


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the frames, runs and picture.")] = Path("demo"),
    device: o.Device = "auto",
    seed: o.Seed = 0,
    json: o.Json = False,
) -> Report:
    """Run the whole path on generated frames, offline."""
    from edge_sfda_cli.demo import run_demo

    with terminal() as progress:
        done = run_demo(out, device=device, seed=seed, progress=progress)
    return summaries.of_demo(done)
