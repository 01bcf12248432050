"""The `gait bench` command and its result tables."""
