"""Turning a plan into a standard ONNX model. Nothing here decides anything."""
