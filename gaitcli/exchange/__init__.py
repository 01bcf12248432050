"""Model conversion: import from OpenGait checkpoints and export to ONNX."""
