"""How fast a machine runs ONNX Runtime's kernels: measuring that, storing it, and pricing work by it."""
