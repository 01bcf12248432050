"""Identifies the people in Frigate's events, and labels those events."""
