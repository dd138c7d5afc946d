"""How a frontend's calls reach a replica: through Ray, or through a Unix socket."""
