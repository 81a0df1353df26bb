"""Compiles a step for a TPU without needing one. See docs/preflight.md."""
