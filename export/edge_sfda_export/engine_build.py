"""Building a TensorRT engine. One call sequence serves TensorRT 10.3, 10.16 and 11."""

from pathlib import Path
from types import ModuleType

import psutil

from edge_sfda.errors import EdgeSfdaError, MissingDependencyError

# TensorRT would take all of it, and on a Jetson the camera pipeline lives in the same memory.
WORKSPACE_SHARE_OF_FREE_MEMORY = 0.5


def build_engine(onnx_file: Path, trt: ModuleType) -> bytes:
    """`trt` is the TensorRT module. The ONNX file sets every type, so no precision flag is needed."""
    logger = trt.Logger(trt.Logger.WARNING)
    try:
        builder = trt.Builder(logger)
    except (TypeError, RuntimeError) as error:  # the bindings' way to say that CUDA did not start
        raise MissingDependencyError(f"TensorRT cannot start; it needs an NVIDIA GPU and driver ({error}).") from error
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(onnx_file)):
        causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EdgeSfdaError(f"TensorRT {trt.__version__} cannot read {onnx_file}: {causes}")

    config = builder.create_builder_config()
    workspace = int(psutil.virtual_memory().available * WORKSPACE_SHARE_OF_FREE_MEMORY)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.clear_flag(trt.BuilderFlag.TF32)  # it would round the box arithmetic
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise EdgeSfdaError(f"TensorRT {trt.__version__} could not build {onnx_file}. Its log above says why.")
    return bytes(engine)
