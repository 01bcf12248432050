"""Localization of the people in each frame, by per-frame detection or by region-of-interest tracking."""
