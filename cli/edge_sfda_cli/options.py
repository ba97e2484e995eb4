"""Options that mean the same in every command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from edge_sfda import ModelOptions

_MODEL = "A checkpoint, or torchvision:<constructor> for the published COCO weights."
_IMAGES = "A folder of frames."

Model = Annotated[str, Option(metavar="FILE", help=_MODEL)]
OptionalModel = Annotated[str | None, Option(metavar="FILE", help=_MODEL)]
AnyModel = Annotated[str, Option(metavar="FILE", help="A .pth, .onnx or .engine file, or torchvision:<constructor>.")]
Images = Annotated[Path, Option(metavar="DIR", help=_IMAGES)]
OptionalImages = Annotated[Path | None, Option(metavar="DIR", help=f"{_IMAGES} Default: the run's sample.")]
Labels = Annotated[Path, Option(metavar="FILE", help="COCO JSON labels of the frames.")]
Runs = Annotated[Path, Option(metavar="DIR", help="This camera's workspace.")]
Epochs = Annotated[int | None, Option(min=1, help="Passes over the frames.")]
MemoryBudget = Annotated[
    str | None, Option(metavar="SIZE", help="The most memory to use, such as 1.5GB. Default: 75% of what is free.")
]
Arch = Annotated[str | None, Option(help="The torchvision constructor, when the model has no .json file.")]
Classes = Annotated[str | None, Option(help="Class names in the model's order, separated by commas.")]
MinSize = Annotated[int | None, Option(min=1, help="The short side to which the model resizes frames.")]
MaxSize = Annotated[int | None, Option(min=1, help="The limit on the long side after resizing.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, on failure too.")]

DEFAULT_RUNS = Path("runs")


def model_options(arch: str | None, classes: str | None, min_size: int | None, max_size: int | None) -> "ModelOptions":
    from edge_sfda import ModelOptions

    names = [name.strip() for name in classes.split(",") if name.strip()] if classes else None
    return ModelOptions(arch, names, min_size, max_size)
