"""Our own CPU kernels: C++ in `csrc`, built on first use."""
