"""From the Keras model inside a `model_fn`, and a checkpoint, to a `.keras` file."""
