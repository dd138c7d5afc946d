"""Prometheus metrics. Each event is counted by one frontend, so sums over targets are right."""
