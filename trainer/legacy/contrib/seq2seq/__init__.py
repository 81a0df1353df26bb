"""`tf.contrib.seq2seq`: decoders, the helpers that feed them, attention and the loss."""
