"""The thread pool's native side, which never takes the GIL.

The caller works too, and tasks are claimed from counters, so it never waits for a worker that has not begun.
"""

from typing import Any, NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.job import (
    ALL_STAGES,
    CONCLUDE,
    FINISH,
    KERNEL,
    OUT,
    POOL_JOIN,
    POOL_JOINED,
    POOL_ROUND,
    POOL_SEATS,
    POOL_TAKEN,
    SCRATCH_BYTES,
    SEAT_BYTES,
    SEAT_CLAIMS,
    SEAT_LOCK,
    SEAT_SCRATCH,
    SEAT_STATE,
    SUMMARIZE,
)
from halfmax.backends.cpu.simd.jobs import Job, as_job
from halfmax.backends.cpu.simd.memory import CACHE_LINE
from halfmax.backends.cpu.simd.records import record_reader, write_record
from halfmax.backends.cpu.simd.system import (
    c_function,
    call_address,
    enter_float_mode,
    exchange,
    fetch_and_add,
    leave_float_mode,
    pause,
    read_word,
    replace_if,
    stack_room,
    write_word,
)

IDLE, ASLEEP, INVITED, WORKING = range(4)
"""The states of a worker's seat."""

FROM_THE_END = 1 << 32
"""One word counts the claims on a range of tasks from both of its ends."""

TASKS_PER_THREAD = 8

SPINS_BETWEEN_YIELDS = 64
YIELDS_BEFORE_SLEEP = 100
"""About 0.2 ms: long enough to bridge the Python between two calls."""
YIELDS_BEFORE_NAP = 25

PAGE, MADV_HUGEPAGE = 1 << 16, 14  # The largest base page in use.

malloc, free, madvise = c_function("malloc"), c_function("free"), c_function("madvise")
thread_identity = c_function("pthread_self")
sched_yield, usleep = c_function("sched_yield"), c_function("usleep")
acquire_lock, release_lock = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")


class Round(NamedTuple):
    """What the leader asks of the team. It lies on the leader's stack."""

    header: int
    operands: int
    shared: int
    threads: int
    tasks: int
    task_size: int
    stages: int
    unit: int
    leader: int


_round_at = record_reader(Round)


@subroutine
def run(target: Any, pool: int, header: int, operands: int, threads: int, start_team: int) -> int:
    """Do a job. Returns 1 if there was no memory for it.

    `operands` points to the slots' addresses, after the kernel's. `start_team` is GOMP_parallel, to run
    on an OpenMP team of `threads`, or 0 to run on the pool's own workers.
    """
    _ask_for_huge_pages(read_word(operands + 8 * OUT), as_job(target, header, operands, 0, 0).new_bytes)
    if replace_if(pool + POOL_TAKEN, 0, 1):
        scratch = read_word(_seat(pool, 0) + SEAT_SCRATCH)
        _lead(target, pool, as_job(target, header, operands, scratch, scratch), (threads, start_team))
        write_word(pool + POOL_TAKEN, 0)
        return 0
    # Another thread's job has the workers, and so the cores: this one runs alone.
    memory = malloc(SCRATCH_BYTES + CACHE_LINE)
    if memory == 0:
        return 1
    scratch = (memory + CACHE_LINE) & -CACHE_LINE
    _work_alone(target, as_job(target, header, operands, scratch, scratch))
    free(memory)
    return 0


@kernel
def serve(target: Any, pool: int, number: int) -> None:
    """A worker's whole life."""
    seat = _seat(pool, number)
    while number:
        if _wait_while(target, seat + SEAT_STATE, IDLE, YIELDS_BEFORE_SLEEP):
            if replace_if(seat + SEAT_STATE, INVITED, WORKING):
                _take_tasks(target, pool, number)
                write_word(seat + SEAT_STATE, IDLE)
        elif replace_if(seat + SEAT_STATE, IDLE, ASLEEP):
            acquire_lock(read_word(seat + SEAT_LOCK), 1)


@kernel
def join(target: Any, pool: int) -> None:
    """What each thread of an OpenMP team does."""
    # Seats go by order of arrival, with the caller first, so that it tends to get the same tasks as last time.
    this_round = _round_at(read_word(pool + POOL_ROUND), 0)
    number = 0 if thread_identity() == this_round.leader else fetch_and_add(pool + POOL_JOINED, 1)
    if number < this_round.threads:
        _take_tasks(target, pool, number)


@kernel
def _ask_for_huge_pages(address: int, size: int) -> None:
    """Otherwise a large new result costs more in page faults than in arithmetic."""
    if size:
        start = (address + PAGE - 1) & -PAGE
        madvise(start, (address + size - start) & -PAGE, MADV_HUGEPAGE)


@kernel
def _lead(target: Any, pool: int, job: Job, team: tuple[int, int]) -> None:
    threads = min(team[0], job.useful_threads)
    if threads == 1:
        _work_alone(target, job)
        return
    # Units that would leave some threads with nothing are shared out part by part instead.
    shared_units = job.units % threads if job.parts > 1 and job.units < 4 * threads else 0
    if 2 * shared_units > min(threads, job.parts):
        shared_units = 0
    whole_units = job.units - shared_units
    _hold_round(target, pool, job, team, ALL_STAGES, whole_units)
    for unit in range(whole_units, job.units):
        _hold_round(target, pool, job, team, SUMMARIZE, unit)
        _work(target, job, unit, unit + 1, CONCLUDE, 0, 0)
        _hold_round(target, pool, job, team, FINISH, unit)


@subroutine
def _hold_round(target: Any, pool: int, job: Job, team: tuple[int, int], stages: int, unit: int) -> None:
    """Have the team do all stages of the units before `unit`, or one stage of that unit's parts."""
    size, count = job.parts_per_task, job.parts
    if stages == ALL_STAGES:
        size, count = max(job.units_per_task, min(job.most_units_per_task, unit // (TASKS_PER_THREAD * team[0]))), unit
    tasks = -(-count // size)
    threads = min(team[0], job.useful_threads, tasks)
    if threads == 0 or stages == job.idle_stages:
        return
    this_round = Round(job.header, job.operands, job.shared, threads, tasks, size, stages, unit, thread_identity())
    write_word(pool + POOL_ROUND, stack_room())
    write_record(read_word(pool + POOL_ROUND), 0, this_round)
    for number in range(threads):
        write_word(_seat(pool, number) + SEAT_CLAIMS, 0)
    if team[1] and threads > 1:
        write_word(pool + POOL_JOINED, 1)
        # Always the whole team: OpenMP would end the threads left out, and have to start them again.
        call_address(team[1], read_word(pool + POOL_JOIN), pool, team[0], 0)
    else:
        _work_with_workers(target, pool, threads)


@kernel
def _work_with_workers(target: Any, pool: int, threads: int) -> None:
    for number in range(1, threads):
        if exchange(_seat(pool, number) + SEAT_STATE, INVITED) == ASLEEP:
            release_lock(read_word(_seat(pool, number) + SEAT_LOCK))
    _take_tasks(target, pool, 0)
    for number in range(1, threads):
        state = _seat(pool, number) + SEAT_STATE
        if not replace_if(state, INVITED, IDLE) and not _wait_while(target, state, WORKING, YIELDS_BEFORE_NAP):
            # The worker may have lost its core. Sleeping lets the system move it to this one.
            while read_word(state) == WORKING:
                usleep(1)


@subroutine
def _take_tasks(target: Any, pool: int, number: int) -> None:
    """Each thread begins with a range of its own, which its cache may still hold, and then helps the others."""
    this_round = _round_at(read_word(pool + POOL_ROUND), 0)
    threads, tasks, stages, unit = this_round.threads, this_round.tasks, this_round.stages, this_round.unit
    scratch = read_word(_seat(pool, number) + SEAT_SCRATCH)
    shared = scratch if stages == ALL_STAGES else this_round.shared
    job, size = as_job(target, this_round.header, this_round.operands, scratch, shared), this_round.task_size
    for turn in range(threads):
        owner = (number + turn) % threads
        start, end = owner * tasks // threads, (owner + 1) * tasks // threads
        while True:
            # Helpers work from the far end, so that the same tasks tend to go to the same thread next time.
            claims = fetch_and_add(_seat(pool, owner) + SEAT_CLAIMS, FROM_THE_END if turn else 1)
            by_helpers, by_owner = divmod(claims, FROM_THE_END)
            if start + by_owner + by_helpers >= end:
                break
            first = size * (end - 1 - by_helpers if turn else start + by_owner)
            if stages == ALL_STAGES:
                _work(target, job, first, min(first + size, unit), stages, 0, job.parts)
            else:
                _work(target, job, unit, unit + 1, stages, first, min(first + size, job.parts))


@kernel
def _work_alone(target: Any, job: Job) -> None:
    _work(target, job, 0, job.units, ALL_STAGES, 0, job.parts)


@kernel
def _work(target: Any, job: Job, first_unit: int, end_unit: int, stages: int, first_part: int, end_part: int) -> None:
    mode = enter_float_mode(target, job.flushes)
    call_address(
        read_word(job.operands + 8 * KERNEL),
        job.header,
        job.operands,
        job.scratch,
        job.shared,
        first_unit,
        end_unit,
        stages,
        first_part,
        end_part,
    )
    leave_float_mode(target, mode)


@kernel
def _wait_while(target: Any, address: int, state: int, yields: int) -> bool:
    """Spin until the word changes, giving way to other threads now and then. False if it did not change."""
    for _ in range(yields):
        for _ in range(SPINS_BETWEEN_YIELDS):
            if read_word(address) != state:
                return True
            pause(target)
        sched_yield()
    return False


@kernel
def _seat(pool: int, number: int) -> int:
    return pool + POOL_SEATS + number * SEAT_BYTES
