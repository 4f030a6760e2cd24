"""Where nodes come from: the `Backend` interface, and the user's own hosts."""
