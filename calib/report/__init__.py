"""The report and its file formats. Nothing here runs a model."""
