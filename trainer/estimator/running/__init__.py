"""Drives the engine: everything that touches the disk, the clock or a hook, between loops."""
