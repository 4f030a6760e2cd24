"""Decide what to rent, before anything is rented."""
