"""Image data, from storage to an `input_fn`.

`sources` finds it, `splits` chooses the examples, `decoding` turns them into pixels, and
`batches` or `streaming` feeds those to a model.
"""
