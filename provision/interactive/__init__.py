"""Work on nodes by hand: shells, notebooks and the live view."""
