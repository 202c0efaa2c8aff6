"""Open, check, compare, quantize and convert model weight files.

`weighbridge.numpy` and `weighbridge.torch` have the functions of `safetensors`, for every format.
Importing this module imports neither NumPy nor torch, so that the `weigh` command starts quickly.
"""

from . import _native
from ._calibration import calibrate
from ._errors import (
    Error,
    ExistsError,
    InvalidArgumentError,
    IoError,
    MismatchError,
    MissingTensorError,
    Note,
    NotFoundError,
    SafetensorError,
)
from ._jobs import convert, diff, id, merge, stats, verify
from ._model import Model, open
from ._quantize import dequantize, quantize
from ._reports import Diff, Report, Verification
from ._safe_open import Slice, safe_open
from ._serialize import TensorSpec, deserialize, serialize, serialize_file
from ._tensor import Tensor

__version__ = _native.VERSION

__all__ = [
    "Diff",
    "Error",
    "ExistsError",
    "InvalidArgumentError",
    "IoError",
    "MismatchError",
    "MissingTensorError",
    "Model",
    "NotFoundError",
    "Note",
    "Report",
    "SafetensorError",
    "Slice",
    "Tensor",
    "TensorSpec",
    "Verification",
    "calibrate",
    "convert",
    "dequantize",
    "deserialize",
    "diff",
    "id",
    "merge",
    "open",
    "quantize",
    "safe_open",
    "serialize",
    "serialize_file",
    "stats",
    "verify",
]
