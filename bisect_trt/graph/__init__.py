"""Loading, casting and cutting ONNX graphs."""
