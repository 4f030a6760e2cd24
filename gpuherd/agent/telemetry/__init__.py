"""Measure a running job."""
