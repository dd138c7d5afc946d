"""The controller, which keeps the replicas as they are wanted. It is never on a request's way."""
