"""From pictures and text to the tensors that a model was trained on."""
