"""Conversion of tracked detections, or mask images, to aligned walks."""
