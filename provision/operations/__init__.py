"""Look after a whole cluster or account."""
