"""Encoder-decoders, which write a text for a recording, a picture or another text."""
