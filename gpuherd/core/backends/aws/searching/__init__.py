"""Find what clusters have made, spent and stored, from the account alone and with no Pulumi state."""
