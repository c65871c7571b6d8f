"""The number of threads for calls on NumPy and JAX arrays."""

from halfmax.backends.cpu.runtime.thread_pool import POOL


def set_num_threads(n: int) -> None:
    """Let each call use up to `n` threads, its own included. Results do not depend on it.

    >>> hm.set_num_threads(hm.get_num_threads())
    """
    POOL.set_threads(n)


def get_num_threads() -> int:
    """What `set_num_threads` set; by default the cores that this process may use, up to OMP_NUM_THREADS.

    >>> hm.get_num_threads() >= 1
    True
    """
    return POOL.threads
