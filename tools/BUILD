# Bazel rules and maintenance scripts.

exports_files([
    "launcher.sh.tpl",
    "recipe_main.py.tpl",
])
