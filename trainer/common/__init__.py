"""Utilities that every layer may import: errors, logging, storage and TensorFlow's private API."""
