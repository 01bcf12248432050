"""Embedding of walks, similarity scores, calibrated thresholds and the match decision."""
