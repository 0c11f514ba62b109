"""Finding the fastest plan that meets the objective, by running candidates."""
