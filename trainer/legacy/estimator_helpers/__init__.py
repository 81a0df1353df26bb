"""The modules behind `tf.estimator` that frameworks import, and that our own API has no use for."""
