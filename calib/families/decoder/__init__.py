"""A language model, which is judged by how it predicts the next token."""
