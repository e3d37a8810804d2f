"""Where ONNX Runtime defines these classes."""

from .._binding import IOBinding
from .._devices import OrtDevice
from .._ortvalue import OrtValue
from .._session import InferenceSession

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
