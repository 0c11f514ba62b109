"""Where a model will run, and what it accepts."""
