"""The encode engine: it runs each row of a batch once."""
