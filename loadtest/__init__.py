"""The load generator, its report, and the comparisons with peers."""
