from concurrent.futures import ThreadPoolExecutor

from tests.helpers import run_python


def test_int8_layers_train_under_ddp_and_fsdp2(tmp_path):
    def run(rank):
        return run_python("-m", "tests.int8.two_ranks", rank, tmp_path, env={"OMP_NUM_THREADS": "1"})

    with ThreadPoolExecutor(2) as pool:
        assert [result.returncode for result in pool.map(run, (0, 1))] == [0, 0]
