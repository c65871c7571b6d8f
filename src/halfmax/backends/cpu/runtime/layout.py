"""Byte offsets in the memory that the runtime's Python side and its native side share."""

# The thread pool: a header, and then a block for each thread. Words with different writers are a cache line apart.
POOL_IS_BUSY, POOL_THREADS, POOL_TEAM_ENTRY, POOL_ROUND, POOL_ARRIVALS, POOL_WORKERS = 0, 8, 16, 64, 72, 128
WORKER_STATE, WORKER_LOCK, WORKER_SCRATCH, WORKER_CLAIMS, WORKER_BYTES = 0, 8, 16, 128, 256

# The registry in which XLA's handler looks up kernels. Each entry is two words: a kernel's id and its address.
REGISTRY_POOL, REGISTRY_MESSAGE, REGISTRY_COUNT, REGISTRY_ENTRIES, ENTRY_BYTES = 0, 8, 16, 24, 16
