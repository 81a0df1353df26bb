"""Continuous evaluation: scores each checkpoint, records the scores, and keeps the best."""
