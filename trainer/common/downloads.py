"""Classifies a failed download as transient or permanent, whichever HTTP library was used."""

import errno
import re
from collections.abc import Iterator

from tpu_trainer.common.errors import TrainerError, TransientError, UsageError

# By name, since sockets, urllib, requests and httpx have no class in common, and the libraries
# above them change which they use.
_LASTING = {"SSLCertVerificationError", "OfflineModeIsEnabled", "UnsupportedProtocol"}
_PASSING = {
    "ConnectionError", "TimeoutError", "gaierror", "SSLEOFError", "IncompleteRead",
    "ContentTooShortError", "RetryError", "TransportError",
}  # fmt: skip
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
# TensorFlow Datasets, and a proxy's refusal in urllib and in httpx, have the status only as text.
_STATUS = re.compile(r"(?:HTTP code: |Tunnel connection failed: |^)([45]\d\d)\b")
_TRY_LATER = (408, 429, 500, 502, 503, 504, *range(520, 525))


def failure(error: Exception, problem: str, remedy: str) -> TrainerError:
    """What to raise for `error`. `remedy` is for a failure that would happen again."""
    if is_transient(error):
        return TransientError(
            f"{problem} The network or the server failed: run this again when it is back."
        )
    return UsageError(f"{problem} {remedy}")


def is_transient(error: BaseException) -> bool:
    causes = list(_causes(error))
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if kinds & _LASTING:
        return False
    if status := status_of(error):
        return status in _TRY_LATER
    return bool(kinds & _PASSING) or any(getattr(c, "errno", None) in _NO_ROUTE for c in causes)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind the error, if a server answered."""
    return next(filter(None, map(_own_status, _causes(error))), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _own_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int) and status >= 400:
        return status
    found = _STATUS.search(str(error))
    return int(found[1]) if found else None
