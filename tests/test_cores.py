from threadpoolctl import ThreadpoolController

from gaitcli import cores


def test_blas_limit_is_removed_when_the_last_caller_exits():
    import numpy  # noqa: F401

    cores._get_threadpool_controller.cache_clear()
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {pool["num_threads"] for pool in blas.info()}

    with blas.limit(limits=2):
        initial_counts, first, second = (
            get_thread_counts(),
            cores.limit_blas_threads(),
            cores.limit_blas_threads(),
        )
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == initial_counts != {1}
