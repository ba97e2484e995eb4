"""Tracing a detector's static forward pass into plain ONNX."""

import io
import json
import warnings

import onnx
import torch

from edge_sfda.detectors.model import Model
from edge_sfda.structures import Size
from edge_sfda_export.tensors import INPUT, OUTPUTS

# The newest that TensorRT 10.3, on JetPack 6, is known to read.
OPSET, IR_VERSION = 17, 8
CLASSES_KEY = "edge_sfda.classes"


def build_onnx(model: Model, frame_size: Size) -> bytes:
    import onnxslim  # slow to import, and only export needs it

    graph = model.detector(torch.device("cpu")).static_graph(frame_size)
    blank = torch.zeros(1, *frame_size, 3, dtype=torch.uint8)
    traced = io.BytesIO()
    with warnings.catch_warnings():
        # The tracer warns that shapes become constants, which is the point, and that it is the older exporter.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            graph,
            (blank,),
            traced,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            opset_version=OPSET,
            dynamo=False,
        )
    proto = onnxslim.slim(onnx.load_from_string(traced.getvalue()))
    proto.ir_version = IR_VERSION
    onnx.helper.set_model_props(proto, {CLASSES_KEY: json.dumps(model.spec.classes)})
    return proto.SerializeToString()
