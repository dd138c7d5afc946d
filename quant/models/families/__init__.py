"""One file a family: `read_config` reads its config, and `recipe` makes its parts."""
