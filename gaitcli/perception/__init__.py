"""Conversion of frames to walks: localization, segmentation and pose estimation, tracking and alignment."""
