"""What must be found out, and set, before TensorFlow loads. Nothing here imports it."""
