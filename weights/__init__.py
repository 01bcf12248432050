"""Weights trained by this project, and the manifest of every weight file."""
