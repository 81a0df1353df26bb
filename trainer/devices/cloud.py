"""Asks the Cloud TPU API about a named TPU: is it ready, and is it still there?"""

import http.client
import pathlib
import socket
import time
import urllib.error
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tpu_trainer.bootstrap import options
from tpu_trainer.common import background
from tpu_trainer.common.errors import DevicesLostError, TransientError, UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.devices.preemption import AGAIN, Trouble

T = TypeVar("T")

ANSWER_SECS = 30.0
POLL_SECS = 10.0
_GONE = frozenset({"PREEMPTED", "TERMINATED", "STOPPING", "STOPPED", "DELETING", "HIDDEN"})
_NO_NODE = (
    "it does not exist (HTTP 404). A queued resource has no node while it waits; otherwise check "
    "the name, zone and project"
)
_PRODUCT_NAME = pathlib.Path("/sys/class/dmi/id/product_name")


class Status(NamedTuple):
    state: str | None
    health: str | None

    def __str__(self) -> str:
        return ", ".join(filter(None, self)) or "unknown"

    @property
    def is_ready(self) -> bool:
        return self.state == "READY" and self.health in (None, "HEALTHY", "HEALTH_UNSPECIFIED")


def within_time(call: Callable[[], T]) -> T:
    """Runs `call` with a timeout, since the Cloud TPU client sets none."""
    try:
        return background.start("Cloud TPU API", call).result(ANSWER_SECS)
    except TimeoutError:
        raise TimeoutError(f"no answer in {ANSWER_SECS:g} s") from None


def locate(name: str, make_resolver: Callable[[], T]) -> T:
    """Makes a resolver, which asks the metadata server for a missing zone or project.

    Raises an `OSError` if this machine has no such server, and a `TransientError` if it may answer
    another time.
    """
    try:
        return within_time(make_resolver)
    except (OSError, http.client.HTTPException) as error:
        if _has_no_metadata_server(error):
            raise
        raise TransientError(
            f"The metadata server did not give TPU {name}'s zone and project ({error}). Run the "
            "same command again, or pass both (--tpu_zone and --gcp_project)."
        ) from None


class CloudTpu:
    """Adds retries and timeouts to a `cloud_tpu_client.Client`."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.name: str = client.name()

    def wait_until_ready(self, then: Callable[[], T]) -> T:
        """Waits for the TPU to be ready, and returns `then()`, which is retried if it fails."""
        timeout = options.current().tpu_timeout
        deadline, said = time.monotonic() + timeout, ""
        while True:
            try:
                status = self._status()
                if status.is_ready:
                    return within_time(then)
            except Exception as error:  # The client lets each library's own errors through.
                self._refuse_if_permanent(error)
                is_absent = _http_status(error) == 404
                problem = _NO_NODE if is_absent else f"the Cloud TPU API failed ({_reason(error)})"
            else:
                if status.state in _GONE:
                    raise DevicesLostError(f"TPU {self.name} is {status}. {AGAIN}")
                problem = f"it is {status}"
            if time.monotonic() >= deadline:
                raise DevicesLostError(
                    f"TPU {self.name} was not ready within {timeout:g} s: {problem}. {AGAIN}"
                )
            if problem != said:
                logger.warning("Waiting for TPU %s: %s.", self.name, said := problem)
            time.sleep(min(POLL_SECS, max(0, deadline - time.monotonic())))

    def check_health(self) -> Trouble | None:
        try:
            status = self._status()
        except Exception as error:
            if _http_status(error) == 404:
                return Trouble(f"TPU {self.name} has been deleted", is_gone=True)
            return Trouble(f"TPU {self.name} cannot be asked its health ({_reason(error)})", False)
        is_gone = status.state != "READY" or status.health == "UNHEALTHY_MAINTENANCE"
        return None if status.is_ready else Trouble(f"TPU {self.name} is {status}", is_gone)

    def _status(self) -> Status:
        return within_time(lambda: Status(self._client.state(), self._client.health()))

    def _refuse_if_permanent(self, error: Exception) -> None:
        if type(error).__name__ == "ApplicationDefaultCredentialsError":
            if _is_in_google_cloud():  # The client tries once, for 3 s, and caches the failure.
                raise TransientError(
                    f"The metadata server gave no credentials for TPU {self.name}. {AGAIN}"
                )
            remedy = "Run `gcloud auth application-default login`."
        elif _http_status(error) in (401, 403):
            remedy = "Give this account the tpu.nodes.get permission, and enable the API."
        elif _http_status(error) == 400:
            remedy = "Check its name, zone and project."
        else:
            return
        raise UsageError(f"TPU {self.name} cannot be looked up ({_reason(error)}). {remedy}")


def _has_no_metadata_server(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code < 500 and error.code not in (408, 429)
    is_unknown = isinstance(getattr(error, "reason", None), socket.gaierror)
    return is_unknown and not _is_in_google_cloud()


def _is_in_google_cloud() -> bool:
    try:
        return _PRODUCT_NAME.read_text().startswith("Google")
    except OSError:
        return False


def _http_status(error: BaseException) -> int | None:
    # The client turns every failure into a ValueError, while handling the real one.
    response = getattr(error.__context__ or error, "resp", None)
    return None if response is None else int(response.status)


def _reason(error: BaseException) -> str:
    status = _http_status(error)
    cause = error.__context__ if isinstance(error, ValueError) and error.__context__ else error
    return f"HTTP {status}" if status else str(cause).partition(". ")[0]
