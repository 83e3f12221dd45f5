"""One backend for TensorRT 10, 11 and TensorRT for RTX. Nothing of NVIDIA's is imported until it starts."""

from bisect_trt.backends.tensorrt.installing import installed
from bisect_trt.backends.tensorrt.library import supports_weak_typing
from bisect_trt.backends.tensorrt.runner import TensorRTRunner

__all__ = ["TensorRTRunner", "installed", "supports_weak_typing"]
