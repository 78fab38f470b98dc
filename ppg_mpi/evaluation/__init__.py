"""Using a trained policy: in users' code, for evaluation, for videos and as an ONNX file."""
