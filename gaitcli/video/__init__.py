"""Sources of timestamped frames: video files, image directories, network streams and arrays."""
