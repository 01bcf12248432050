"""The configuration file, `gait.toml`."""
