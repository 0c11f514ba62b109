"""Finding the fastest plan that meets a budget, by running candidates."""
