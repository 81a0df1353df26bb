"""Rewrites of a `Program`, each with one purpose."""
