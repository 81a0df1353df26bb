"""The public API: estimators, specs, configs and export.

`graph/` calls a program's functions to describe a step, and `running/` drives the engine with it.
"""
