"""Readers for the files that users bring: pictures, prompts and traces."""
