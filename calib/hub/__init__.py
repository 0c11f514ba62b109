"""The Hugging Face hub: from a name or from safetensors to a folder of ONNX graphs, and a card to publish it with."""
