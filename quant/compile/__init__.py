"""Warm compilation: whole graphs, one for each shape, with lean guards."""
