"""The kinds of model. Each says how it is recognized, fed and driven, and nothing else asks which it is."""
