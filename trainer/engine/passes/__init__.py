"""Compiler passes over a `Program`. `pipeline.py` has the order in which they run."""
