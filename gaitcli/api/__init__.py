"""The Python API. Each command of the CLI parses its arguments, calls this package and prints the result."""
