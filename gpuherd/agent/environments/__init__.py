"""Build and enter a software environment."""
