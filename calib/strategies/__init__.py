"""The ways from float graphs and samples to a plan. Each does what `strategy.Strategy` says."""
