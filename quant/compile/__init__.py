"""Warm compilation: whole graphs, with lean guards, ready before traffic."""
