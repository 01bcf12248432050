"""Conversion of per-frame detections to tracks: association, occlusion handling and tracklet splitting."""
