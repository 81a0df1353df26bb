"""Drives the engine, and does what happens between loops: hooks, checkpoints and logging."""
