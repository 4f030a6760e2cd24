"""Turn what the library returns into text on the terminal."""
