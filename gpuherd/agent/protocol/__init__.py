"""What crosses the wire or lies in the store: types and pure rules."""
