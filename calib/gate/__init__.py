"""Deciding from measurements whether a model may ship. Nothing here runs a model."""
