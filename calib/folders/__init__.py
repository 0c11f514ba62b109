"""Model folders, as optimum, onnxruntime-genai and transformers.js lay them out."""
