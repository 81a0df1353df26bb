"""A recipe and its settings, as one object with a method for each command.

`config` is what the user gave, `settings` what that comes to for one `model_dir`, `run` the
estimator, and `inputs` its data. Each command is a module that puts these together.
"""
