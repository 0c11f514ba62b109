"""The arithmetic of quantization. Nothing here sees a graph or a runtime."""
