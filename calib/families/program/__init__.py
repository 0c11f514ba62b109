"""A user's own program as a model: running it, recording what it feeds its graphs, and comparing its answers."""
