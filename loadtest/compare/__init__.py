"""Benchmarks beside peers: interleaved in one run, on the same cores, each peer at its best."""
