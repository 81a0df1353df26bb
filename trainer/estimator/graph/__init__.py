"""Calls `input_fn` and `model_fn` once, and describes the step that they make."""
