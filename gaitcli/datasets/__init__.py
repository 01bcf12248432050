"""Readers for gait data sets, and the memory-mapped store that training and evaluation use."""
