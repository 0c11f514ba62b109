"""Deciding each layer's form and each tensor's parameters. Nothing here edits a graph."""
