# Bazel rules and maintenance scripts.
