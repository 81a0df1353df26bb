"""What every layer may import: errors, the logger, and TensorFlow's private API."""
