import pytest
from safetensors.numpy import load_file

from tests.parallel.two_hosts import two_hosts
from tests.support import run

pytestmark = pytest.mark.slow

EPOCHS, MINIBATCHES, ITERATIONS = 2, 8, 2
TRAIN = [
    *("-m", "ppg_mpi.train", "--preset", "control", "--seed", 1, "--threads", 1, "--device", "cpu"),
    *("--workers", 2, "--num_envs", 4, "--nstep", 32, "--interacts_total", 256 * ITERATIONS),
    *("--n_epoch_pi", EPOCHS, "--n_epoch_vf", EPOCHS, "--nminibatch", MINIBATCHES),
]


def test_training_across_a_link_gives_the_weights_of_one_host(tmp_path):
    with two_hosts(tmp_path) as hosts:
        hosts.run(*TRAIN, "--log_dir", tmp_path / "mpi")
        hosts.run(*TRAIN, "--log_dir", tmp_path / "gloo", "--backend", "gloo")
        carried = hosts.bytes_each_way()
    run(2, *TRAIN, "--log_dir", tmp_path / "one_host")

    expected = load_file(tmp_path / "one_host" / "model.safetensors")
    for backend in ("mpi", "gloo"):
        weights = load_file(tmp_path / backend / "model.safetensors")
        assert {k: v.tobytes() for k, v in weights.items()} == {k: v.tobytes() for k, v in expected.items()}
    gradient_bytes = 4 * sum(array.size for name, array in expected.items() if name.endswith("weight"))
    assert min(carried) > 2 * ITERATIONS * EPOCHS * MINIBATCHES * gradient_bytes
