"""A replica's process: one engine, the loop that drives it, and what it reports."""
