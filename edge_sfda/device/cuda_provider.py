"""Whether ONNX Runtime can use the GPU. It lists the providers that it was built with, whether or not they load."""

import sys
from contextlib import redirect_stdout
from functools import cache

from edge_sfda import optional

CUDA = "CUDAExecutionProvider"
# A convolution, because cuDNN loads only when one runs.
PROBE = """
<ir_version: 8, opset_import: ["": 17]>
probe (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { y = Conv(x, x) }
"""


def has_cuda_provider() -> bool:
    return CUDA in optional.onnxruntime().get_available_providers() and _runs()


@cache
def _runs() -> bool:
    import numpy as np
    from onnx.parser import parse_model

    try:
        with redirect_stdout(sys.stderr):  # it prints why it fell back
            session = optional.onnxruntime().InferenceSession(parse_model(PROBE).SerializeToString(), providers=[CUDA])
            session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except Exception:  # its errors share no narrower base class
        return False
    return CUDA in session.get_providers()
