"""Procedurally generated walkers, used as training data and in the example clips."""
