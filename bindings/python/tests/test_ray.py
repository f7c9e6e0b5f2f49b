import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from models import DOUBLE

HERE = Path(__file__).parent


def isolated(*arguments):
    """Ray probes outside addresses, so it gets a network with nothing but loopback.

    It gets process ids of its own too, so that all its processes end with the script.
    """
    namespaces = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    command = [*namespaces, "sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable]
    # A short path, because Ray puts sockets beneath it.
    with tempfile.TemporaryDirectory() as folder:
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local", "TMPDIR": folder}
        return subprocess.check_output(
            [*command, *arguments], env=os.environ | settings, text=True, timeout=240
        )


def test_tasks_and_actors_share_one_server_that_is_kept_alive():
    isolated(HERE / "on_ray.py")


def test_the_example(tmp_path):
    (tmp_path / "double.onnx").write_bytes(DOUBLE)
    np.save(tmp_path / "x.npy", np.ones((2, 3), np.float32))
    example = HERE.parent / "examples" / "ray_tasks.py"
    output = isolated(example, tmp_path / "double.onnx", tmp_path / "x.npy")
    assert "[[2.0, 2.0, 2.0], [2.0, 2.0, 2.0]]" in output
