"""What exported files are called."""

from pathlib import Path

from edge_sfda_export.parity import TOLERANCES, Precision

TIMING_CACHE_FILE = ".tensorrt-timings"


class FileNames:
    """`out` is a folder, or the name of the ONNX file in the precision that was asked for."""

    def __init__(self, out: Path, precision: Precision = "fp32") -> None:
        named = out.suffix == ".onnx"
        self._base = out if named else out / "model.onnx"
        self.folder, self.engine = self._base.parent, self._base.with_suffix(".engine")
        self.main = out if named else self.onnx(precision)

    def onnx(self, precision: Precision) -> Path:
        return self._base if precision == "fp32" else self._base.with_suffix(f".{precision}.onnx")

    def existing(self) -> list[Path]:
        return [path for path in (*map(self.onnx, TOLERANCES), self.engine) if path.exists()]
