"""The results for people and for programs: on the terminal, as JSON, and as a report."""
