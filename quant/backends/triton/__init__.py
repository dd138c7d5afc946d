"""The operators as Triton kernels. Nothing imports this package until the back end is chosen."""
