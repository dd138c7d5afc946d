"""Quantization schemes, kernels, models and warm compilation, in one process."""
