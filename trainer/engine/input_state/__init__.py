"""Saves and restores a `tf.data` iterator's position, when that is safe, fast and small."""
