"""The intermediate representation: read from a graph, rewritten, and written as a function."""
