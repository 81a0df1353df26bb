"""Puts back what programs written for Estimator import, and runs them unedited.

`names/` says what each old name now means, and `contrib/` holds what nothing else provides.
"""

from tpu_trainer.legacy.installer import install

__all__ = ["install"]
