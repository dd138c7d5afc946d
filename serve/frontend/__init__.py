"""One inner service, and a thin adapter over it for each protocol."""
