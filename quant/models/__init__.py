"""Two networks, and for each family a file that maps its checkpoints onto one of them."""
