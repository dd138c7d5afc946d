"""Engines run one model in one process. They know nothing of Ray or gRPC."""
