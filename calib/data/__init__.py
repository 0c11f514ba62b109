"""Samples from files as people have them."""
