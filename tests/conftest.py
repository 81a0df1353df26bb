"""Gives TensorFlow four logical CPUs, so that replicas really are on different devices."""

import logging
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# No test may reach for a cloud, even on a machine that is in one.
os.environ |= {"NO_GCE_CHECK": "True", "TPU_SKIP_MDS_QUERY": "1", "CUDA_VISIBLE_DEVICES": ""}
for name in ("TPU_NAME", "TF_CONFIG"):
    os.environ.pop(name, None)

import tensorflow as tf  # noqa: E402

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)


@pytest.fixture
def logged():
    """The messages that the library logs, at any level."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("tensorflow.tpu_trainer")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(level)


def pytest_collection_modifyitems(items):
    """Lets CI prove Bazel's test targets without running every test twice."""
    most = os.environ.get("TPU_TRAINER_TESTS_PER_RUN")
    if most:
        del items[int(most) :]
