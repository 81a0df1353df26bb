"""Compiles a step for a TPU that is not there. See docs/preflight.md."""
