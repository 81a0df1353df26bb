"""Image data: `sources` finds it, `decoding` loads it, and `batches` makes an `input_fn` of it."""
