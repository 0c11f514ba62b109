"""What accuracy means for a model: one loss for the search, and the checks for the gate."""
