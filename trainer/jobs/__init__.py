"""Whole jobs made of an estimator's calls, and the records that they keep in `model_dir`."""
