"""A loaded model with its graphs, ready for an engine to drive."""
