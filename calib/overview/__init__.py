"""What `calib inspect` shows of a model."""
