"""Where in the model the error comes from."""
