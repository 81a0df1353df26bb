"""Starts workers, here or on Ray, and restarts them after a failure."""
