"""Gait model files and third-party weight downloads."""
