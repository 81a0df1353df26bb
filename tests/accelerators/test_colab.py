import pytest

from simulators import devices
from support import processes


@pytest.mark.runs_on("TPU")
def test_every_way_to_look_for_an_unnamed_tpu_finds_this_machines(tmp_path):
    unnamed = dict.fromkeys(("TPU_NAME", "COLAB_TPU_ADDR", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS"), "")
    command = [*processes.TPU_TRAINER, "run", "-m", "support.colab_on_cores"]
    found = processes.last_line(processes.run(command, cwd=tmp_path, env=unnamed).stdout)
    ways = ("under try", "connect", "None", "empty", "no resolver")
    assert found == {key: [["TPU"] * devices.COUNT, devices.COUNT] for key in ways}
