"""Stop a node at the budget, when it is idle, or on a spot notice."""
