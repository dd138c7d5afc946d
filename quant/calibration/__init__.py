"""int4 rounding that makes up for its own errors, on a sample of text."""
