"""A model file to a float graph in one normal form."""
