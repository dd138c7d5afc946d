"""From users' text and pictures to what a model takes. Imports no torch."""
