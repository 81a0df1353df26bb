"""Runs workers on a Ray cluster, through Ray Train. It needs the `ray` extra."""
