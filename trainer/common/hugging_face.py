"""The files of a model in Hugging Face's format, from a folder or from the hub."""

import dataclasses
import http
import json
import os
import pathlib
import re
from typing import Any

from tpu_trainer.common import downloads, storage
from tpu_trainer.common.errors import UsageError


def is_hub_name(name: str) -> bool:
    """Whether it has the form `owner/name`, and is not a path on this machine."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.exists(name)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """Finds a model's files. One from the hub is downloaded only if it is not in the cache.

    Args:
        source: The absolute path of a folder, or a name on the hub.
        argument: What the user gave `source` as, such as `--backbone`, for messages.
    """

    source: str
    argument: str

    def path(self, name: str) -> str:
        """The local path of a file that the model must have."""
        if os.path.isabs(self.source):
            if not os.path.isfile(path := os.path.join(self.source, name)):
                raise UsageError(
                    f"A Hugging Face model's folder must have {name}; {self.source} has none."
                )
            return path
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(self.source, name)
        if isinstance(cached, str):
            return cached
        try:
            return huggingface_hub.hf_hub_download(self.source, name)
        except Exception as error:  # Its HTTP libraries have no class in common.
            raise downloads.failure(
                error,
                f"{name} of {self.source} could not be downloaded from Hugging Face "
                f"({storage.reason(error)}).",
                "Check the name and your access, or pass a folder that holds the model as "
                f"{self.argument}.",
            ) from None

    def find(self, name: str) -> str | None:
        """`path`, or None if the model has no such file. A failed download is still an error."""
        if os.path.isabs(self.source):
            return self.path(name) if os.path.isfile(os.path.join(self.source, name)) else None
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(self.source, name)
        if cached is not None:  # The cache also remembers that a file does not exist.
            return cached if isinstance(cached, str) else None
        try:
            return self.path(name)
        except UsageError as error:
            if downloads.status_of(error) == http.HTTPStatus.NOT_FOUND:
                return None
            raise

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        """The object in a JSON file. It is empty if a file that is not required is missing."""
        path = self.path(name) if required else self.find(name)
        try:
            return dict(json.loads(pathlib.Path(path).read_bytes())) if path else {}
        except (TypeError, ValueError) as error:
            raise UsageError(f"{path} must be a JSON object; {error}. Download it again.") from None
