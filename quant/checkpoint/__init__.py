"""Quantized checkpoints. docs/quantization.md defines the format, which never changes."""
