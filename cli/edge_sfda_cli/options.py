"""Options that mean the same in every command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from edge_sfda.errors import InputError

if TYPE_CHECKING:
    from edge_sfda import ModelOptions

_MODEL = "A torchvision checkpoint, a YOLO .pt, a transformers folder, hf:OWNER/NAME or torchvision:<constructor>."
_IMAGES = "A folder of frames, a frame or a video. Give several by repeating it."

Model = Annotated[str, Option(metavar="FILE", help=_MODEL)]
OptionalModel = Annotated[str | None, Option(metavar="FILE", help=_MODEL)]
AnyModel = Annotated[str, Option(metavar="FILE", help="An .onnx or .engine file, or any model that adapt takes.")]
Images = Annotated[list[Path], Option(metavar="PATH", help=_IMAGES)]
# So that a shell's `--images clips/*.mp4` works.
MoreImages = Annotated[list[Path] | None, Argument(hidden=True, metavar="[PATH]")]
OptionalImages = Annotated[list[Path] | None, Option(metavar="PATH", help=f"{_IMAGES} Default: the run's sample.")]
LabelledImages = Annotated[Path, Option(metavar="DIR", help="A folder of frames.")]
Labels = Annotated[Path, Option(metavar="PATH", help="A COCO JSON file, or a folder of VOC XML or YOLO text files.")]
Runs = Annotated[Path, Option(metavar="DIR", help="This camera's workspace.")]
Epochs = Annotated[int | None, Option(min=1, help="Passes over the frames.")]
MemoryBudget = Annotated[
    str | None, Option(metavar="SIZE", help="The most memory to use, such as 1.5GB. Default: 75% of what is free.")
]
CheckpointEvery = Annotated[
    str | None, Option(metavar="TIME", help="How often to save. Default: after 20s, then ever more rarely, up to 10m.")
]
Resume = Annotated[bool, Option("--resume", help="Go on with the stopped run, or start one if none is.")]
Arch = Annotated[str | None, Option(help="Such as fcos_resnet50_fpn, for a new model or one without a .json file.")]
Classes = Annotated[str | None, Option(help="Class names in the model's order, separated by commas.")]
MinSize = Annotated[int | None, Option(min=1, help="The input size: the short side of a frame, or a YOLO's imgsz.")]
MaxSize = Annotated[int | None, Option(min=1, help="The limit on the long side after resizing.")]
PixelRange = Annotated[
    str | None,
    Option(metavar="LOW,HIGH", help="The values of 16-bit frames that are black and white. Default: measured."),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, on failure too.")]

DEFAULT_RUNS = Path("runs")


def variable_of(option: str) -> str:
    return "EDGE_SFDA_" + option.removeprefix("--").replace("-", "_").upper()


def is_from_variable(context: Context, parameter: str) -> bool:
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "ENVIRONMENT"


def model_options(
    arch: str | None, classes: str | None, min_size: int | None, max_size: int | None, pixel_range: str | None
) -> "ModelOptions":
    from edge_sfda import ModelOptions

    names = [name.strip() for name in classes.split(",") if name.strip()] if classes else None
    return ModelOptions(arch, names, min_size, max_size, _two_numbers(pixel_range) if pixel_range else None)


def _two_numbers(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.replace(":", ",").split(","))
    except ValueError as error:
        raise InputError(f"--pixel-range {text} is not two numbers, such as 7000,9000.") from error
    return low, high
