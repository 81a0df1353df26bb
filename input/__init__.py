"""Image data, from where it is kept to an `input_fn`.

`sources` finds it, `splitting` chooses the examples, `decoding` turns them into pixels, and
`batches` or `streaming` feeds those to a model.
"""
