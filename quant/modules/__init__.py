"""Quantizing any `nn.Module`: `quant.quantize`."""
