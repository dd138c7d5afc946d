"""Replicas, their controller, and the routing of work to them."""
