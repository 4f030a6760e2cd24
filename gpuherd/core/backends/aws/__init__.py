"""Live operations on an AWS account."""
