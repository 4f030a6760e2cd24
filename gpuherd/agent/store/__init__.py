"""Copy results to the store, and back."""
