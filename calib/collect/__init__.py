"""One pass over the samples, to `Statistics`."""
