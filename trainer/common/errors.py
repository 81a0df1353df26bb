"""The errors that we raise on purpose. Each message gives the rule, the value and the remedy."""

import numbers


class TrainerError(Exception):
    """An error whose message is enough. The command line shows no traceback, and exits 1."""


class UsageError(TrainerError, ValueError):
    """An argument, a flag or the data is wrong. It is also a `ValueError`.

    The message gives the rule, the value received and a remedy. The command line exits with status
    2.
    """


class UnsupportedError(UsageError, NotImplementedError):
    """A program uses a feature that tpu-trainer does not implement.

    It is a `UsageError` and a `NotImplementedError`. The message names the feature, and an
    alternative if there is one.
    """


class TpuRuleError(UsageError):
    """A step breaks one of the rules that hold on a TPU, and with `use_tpu=True` on any device."""


class TransientError(TrainerError):
    """A network or a service failed, and may come back. The command line exits with `STATUS`."""

    STATUS = 75


class DevicesLostError(TransientError):
    """A TPU or a worker was lost, as in a preemption. Run the same command again."""


class UnreachableError(TrainerError):
    """The other workers, or Ray, did not answer, and the job never began."""


def check_positive_integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; received {value!r}.")
    if int(value) <= 0:
        raise UsageError(f"{name} must be positive; received {value}.")
