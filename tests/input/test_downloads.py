"""Downloads from Hugging Face, TensorFlow Datasets and Keras, each from a server on loopback."""

import http.server
import importlib
import socket
import sys
import textwrap
import threading

import keras
import pytest

from simulators.bucket import Bucket
from support.images import encoded, noise
from support.processes import free_addresses, run_python
from tpu_trainer import UsageError
from tpu_trainer.common import downloads
from tpu_trainer.common.errors import TransientError
from tpu_trainer.input.sources import open_source

# A status, or what else goes wrong; and whether that may pass.
FAULTS = {401: False, 403: False, 404: False, 429: True, 503: True, "drop": True, "cut": True}


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers as the first fault that is named in the path says, and else with an image."""

    def do_GET(self):
        self.server.paths.append(self.path)
        fault = next((each for each in FAULTS if f"/{each}/" in self.path), 200)
        if fault == "drop":
            return
        body = encoded(noise(0))
        self.send_response(200 if fault == "cut" else fault)
        headers = {"Content-Length": len(body), "ETag": '"1"', "X-Repo-Commit": "0" * 40}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:9] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.paths, made.url = [], f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def hub_statuses(folder, url, names, **more):
    """How `train` exits with each of these as its backbone."""
    code = f"""
        import time
        from tpu_trainer.cli import main
        time.sleep = lambda secs: None  # Between the library's own tries.
        for name in {names}:
            print(main(["train", "--config=resnet50-transfer", f"--backbone=owner/{{name}}"]))
    """
    hub = {"HF_ENDPOINT": url, "HF_HOME": str(folder), "HF_HUB_DISABLE_XET": "1", **more}
    with Bucket() as proxy:  # It would stop a request for any other host.
        done = run_python(code, env=proxy.environment | hub)
    assert done.stderr.count("could not be downloaded from Hugging Face") == len(names)
    return list(map(int, done.stdout.split()))


def test_hugging_face(server, tmp_path):
    expected = [75 if may_pass else 2 for may_pass in FAULTS.values()]
    assert hub_statuses(tmp_path, server.url, list(FAULTS)) == expected
    assert all(any(f"/{fault}/" in path for path in server.paths) for fault in FAULTS)


@pytest.mark.parametrize(("offline", "status"), [("0", 75), ("1", 2)])
def test_hugging_face_out_of_reach(tmp_path, offline, status):
    nobody = f"http://{free_addresses(1)[0]}"
    assert hub_statuses(tmp_path, nobody, ["name"], HF_HUB_OFFLINE=offline) == [status]


@pytest.mark.parametrize("fault", FAULTS)
def test_keras(server, tmp_path, fault):
    with pytest.raises(Exception) as caught:
        keras.utils.get_file(origin=f"{server.url}/{fault}/w.h5", cache_dir=tmp_path)
    assert downloads.is_transient(caught.value) == FAULTS[fault]


def test_a_name_that_does_not_resolve_may_later_but_a_full_disk_is_no_outage():
    assert downloads.is_transient(socket.gaierror(socket.EAI_AGAIN, "Temporary failure"))
    assert not downloads.is_transient(OSError(28, "No space left on device"))


BUILDER = """
    import tensorflow_datasets as tfds
    {imports}

    class {name}(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(num_classes=2)
            features = tfds.features.FeaturesDict(dict(image=tfds.features.Image(), label=label))
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return dict(train=self._generate_examples(manager.download("{url}")))

        def _generate_examples(self, path):
            {work}
            yield 0, dict(image=path, label=1)
"""


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Registers a data set of one image."""
    from tensorflow_datasets.core.download import downloader

    monkeypatch.setattr(downloader, "MAX_RETRIES", 1)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.syspath_prepend(tmp_path)

    def make(name, url, imports="", work=""):
        code = BUILDER.format(name=name.title(), url=url, imports=imports, work=work)
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        importlib.invalidate_caches()
        importlib.import_module(name)
        return name

    return make


@pytest.mark.parametrize("fault", FAULTS)
def test_tensorflow_datasets(server, define, fault):
    name = define(f"fails{fault}", f"{server.url}/{fault}/a.jpg")
    with pytest.raises(TransientError if FAULTS[fault] else UsageError, match="must be downloaded"):
        open_source(None, name)
    assert server.paths


@pytest.mark.parametrize(
    ("name", "imports", "work", "package"),
    [
        ("matlab", "", "tfds.core.lazy_imports.scipy.io.loadmat(path)", "scipy"),
        ("opencv", "", "tfds.core.lazy_imports.cv2.imread(path)", "opencv-python-headless"),
        (
            "frames",
            "from tensorflow_datasets.core.utils.lazy_imports_utils import pandas",
            "",
            "pandas",
        ),
    ],
)
def test_a_missing_package_is_named_before_any_download(
    server, define, monkeypatch, name, imports, work, package
):
    for module in ("scipy", "scipy.io", "cv2", "pandas"):
        monkeypatch.setitem(sys.modules, module, None)  # As if it were not installed.
    with pytest.raises(UsageError, match=f"-m pip install {package}$"):
        open_source(None, define(name, f"{server.url}/a.jpg", imports, work))
    assert not server.paths


def test_tensorflow_datasets_asks_no_host_but_the_data_sets_own(server, define, tmp_path):
    define("single", f"{server.url}/a.jpg", work="tfds.core.lazy_imports.PIL_Image.open(path)")
    code = """
        import sys
        sys.modules["scipy"] = None
        import single
        from tpu_trainer import UsageError
        from tpu_trainer.input.sources import open_source
        for name in ("single", "oxford_flowers102", "no_such_set", "kubric:movi_a"):
            try:
                print(len(open_source(None, name).examples("train")))
            except UsageError as error:
                print(str(error).split()[-1])
    """
    with Bucket() as proxy:
        done = run_python(code, env=proxy.environment, cwd=tmp_path)
        assert not proxy.requests()
    assert done.stdout.split()[-4:] == ["1", "scipy", "'no_such_set'.", "--data_dir."]
    assert server.paths == ["/a.jpg"]
