"""A script that runs `jconv check` on a fake TPU, and fails if that initializes a backend."""

import jax._src.xla_bridge

from jconv import cli
from jconv.autotuning import worker, worker_config
from jconv.core.target import Target


def run_fake_request(platform, timeout, function, *args):
    worker_config.get_current_config()
    return None if platform == "tpu" else Target("tpu", "TPU v5 lite", owner_pid=1)


if __name__ == "__main__":
    worker.run_in_worker = run_fake_request
    assert cli.main(["check", "--only", "tpu_dense"]) == 0
    assert not jax._src.xla_bridge.backends_are_initialized()
