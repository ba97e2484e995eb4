"""Export to ONNX and TensorRT, and the jobs that take any kind of model file."""

from edge_sfda_export.exporting import export
from edge_sfda_export.inference import evaluate, predict
from edge_sfda_export.latency import bench
from edge_sfda_export.promotion.promote import promote

__all__ = ["bench", "evaluate", "export", "predict", "promote"]
