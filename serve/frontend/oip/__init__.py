"""The Open Inference Protocol, apart from the two forms that carry it: gRPC and REST."""
