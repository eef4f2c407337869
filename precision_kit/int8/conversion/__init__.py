"""Chooses the layers of a model, converts them, and reports on the result."""
