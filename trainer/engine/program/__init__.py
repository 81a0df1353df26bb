"""The engine's own form of a computation: read from a graph, rewritten, written as a function."""
