"""One operator contract (`base`), several ways to compute it, and the choice among them."""
