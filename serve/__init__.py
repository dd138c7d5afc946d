"""The server: gRPC and HTTP frontends, engines, and the Ray cluster that hosts them."""
