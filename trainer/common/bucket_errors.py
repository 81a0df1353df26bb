"""Classifies Cloud Storage failures as permanent or transient, and suggests a remedy.

TensorFlow raises them as several error classes, some of which also mean a missing or corrupt file.
Only the message has the HTTP status, and only the message survives re-wrapping.
"""

import re

from tpu_trainer.common.errors import TrainerError, TransientError, UsageError

_FAILED_REQUEST = re.compile(
    r"Error executing an HTTP request: "
    r"(?:HTTP response code (?P<status>\d+)|libcurl code (?P<curl>\d+) meaning '(?P<meaning>.*?)',)"
)
_BAD_CERTIFICATES = ("60", "77")  # libcurl's codes. Retrying does not help.


class BucketError(TrainerError):
    """A failed request. Not an `OSError`, which data readers take to mean one bad file."""


class BucketUnavailableError(BucketError, TransientError):
    pass


class NoSuchBucketError(BucketError, UsageError):
    pass


def from_message(message: str, path: str | None = None) -> BucketError | None:
    """The `BucketError` that TensorFlow's `message` describes. A missing object gives None."""
    # A BucketError raised by Python code inside a dataset arrives as text.
    for kind in (BucketError, BucketUnavailableError, NoSuchBucketError):
        if ours := re.search(rf"\b{kind.__name__}: (.*)", message):
            return kind(ours[1])
    failure = _FAILED_REQUEST.search(message)
    if failure is None:
        return None
    if path is None:
        paths = re.findall(r"gs://[^\s'\"]+", message[failure.start() :])
        path = paths[-1] if paths else "a gs:// path"
    said = re.search(r'"message": "(.*)"|<Message>(.*?)</Message>', message)
    status = int(failure["status"] or 0)
    cause = failure["meaning"] or f"HTTP {status}" + (f": {said[1] or said[2]}" if said else "")
    if status in (401, 403):
        return BucketError(
            f"Cloud Storage refused access to {path} ({cause}). The account needs the role "
            "roles/storage.objectAdmin on a bucket that it writes to, and "
            "roles/storage.objectViewer on one that it reads. On a VM, its access scopes must "
            "allow that too. Elsewhere, run `gcloud auth application-default login`."
        )
    if status in (404, 410):
        if "specified bucket does not exist" not in message:
            return None
        return NoSuchBucketError(f"The bucket of {path} must exist; it does not. Check its name.")
    if (400 <= status < 500 and status not in (408, 409, 429)) or (
        failure["curl"] in _BAD_CERTIFICATES
    ):
        return BucketError(f"A request to Cloud Storage for {path} failed ({cause}).")
    return BucketUnavailableError(
        f"Cloud Storage did not answer for {path} ({cause}). Run the same command again: it "
        "continues from the last checkpoint."
    )


def behind(error: BaseException) -> BucketError | None:
    """The failed request in `error`'s chain of causes, if there is one."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        if isinstance(link, BucketError):
            return link
        if found := from_message(str(link)):
            return found
        seen.append(link)
        link = link.__cause__ or link.__context__
    return None
