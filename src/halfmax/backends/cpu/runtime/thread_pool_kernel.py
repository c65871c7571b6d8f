"""The thread pool's native side, which never takes the GIL.

The calling thread works too, and idle threads steal tasks, so a call never waits for a worker that is slow to wake.
"""

from typing import NamedTuple

from halfmax.backends.cpu.jit.functions import kernel, subroutine
from halfmax.backends.cpu.runtime import interface, layout
from halfmax.backends.cpu.runtime.interface import ALL_STAGES, CONCLUDE, FINISH, SUMMARIZE, Task, Workload
from halfmax.backends.cpu.simd.memory import CACHE_LINE
from halfmax.backends.cpu.simd.records import record_reader
from halfmax.backends.cpu.simd.system import (
    c_function,
    call_address,
    enter_float_mode,
    exchange,
    fetch_and_add,
    leave_float_mode,
    on_stack,
    pause,
    read_byte,
    read_word,
    replace_if,
    stack_array,
    write_word,
)
from halfmax.backends.cpu.targets import Target

IDLE, ASLEEP, INVITED, WORKING = range(4)
"""The states of a worker. An idle one is spinning, and a sleeping one is blocked on its lock."""

STOLEN = 1 << 32
"""A thread's claims word counts the tasks that it took in its low half, and those stolen from it in its high half."""

TASKS_PER_THREAD = 8

SPINS_BETWEEN_YIELDS = 64
YIELDS_BEFORE_SLEEP = 100
"""About 0.2 ms, so that workers stay awake during the Python code between two calls."""
YIELDS_BEFORE_CALLER_SLEEPS = 25

MAX_PAGE_BYTES, MADV_HUGEPAGE = 1 << 16, 14

malloc, free, madvise = c_function("malloc"), c_function("free"), c_function("madvise")
pthread_self, sched_yield, usleep = c_function("pthread_self"), c_function("sched_yield"), c_function("usleep")
acquire_lock, release_lock = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")
new_operands = stack_array(interface.MAX_OPERANDS)


class Launch(NamedTuple):
    """One call of a plan. All but `threads` are addresses."""

    kernel: int
    plan: int
    scalars: int
    operands: int
    threads: int
    start_team: int
    """GOMP_parallel, to run on an OpenMP team of `threads`, or 0 to run on the pool's own workers."""


class Round(NamedTuple):
    """One parallel loop, as the calling thread publishes it to the others from its stack."""

    launch: int
    threads: int
    tasks: int
    task_size: int
    stages: int
    unit: int
    caller: int


_launch_at, _round_at, _workload_at = map(record_reader, (Launch, Round, Workload))


@kernel
def set_operand(plan: int, operands: int, index: int, address: int) -> None:
    write_word(_slot(plan, operands, index), address)


@subroutine
def run(target: Target, pool: int, launch: Launch, operand_count: int) -> int:
    """Run a plan to completion. Returns 1 if there was no memory for scratch, and otherwise 0."""
    new_bytes = _workload(launch).new_bytes
    if new_bytes:
        _ask_for_huge_pages(read_word(_slot(launch.plan, launch.operands, operand_count - 1)), new_bytes)
    if replace_if(pool + layout.POOL_IS_BUSY, 0, 1):
        _share_out(target, pool, launch)
        write_word(pool + layout.POOL_IS_BUSY, 0)
        return 0
    # Another thread's call is using the workers, so this one runs alone, with scratch of its own.
    memory = malloc(interface.SCRATCH_BYTES + CACHE_LINE)
    if memory == 0:
        return 1
    _do_units(target, launch, (memory + CACHE_LINE) & -CACHE_LINE, 0, _workload(launch).units)
    free(memory)
    return 0


@kernel
def worker_loop(target: Target, pool: int, number: int) -> None:
    """Spin until invited to a round, sleeping if none comes soon. `number` is never 0, so this never returns."""
    state = _worker(pool, number) + layout.WORKER_STATE
    while number:
        if _wait_while(target, state, IDLE, YIELDS_BEFORE_SLEEP):
            if replace_if(state, INVITED, WORKING):
                _take_tasks(target, pool, number)
                write_word(state, IDLE)
        elif replace_if(state, IDLE, ASLEEP):
            acquire_lock(read_word(_worker(pool, number) + layout.WORKER_LOCK), 1)


@kernel
def team_member(target: Target, pool: int) -> None:
    """What each thread of an OpenMP team runs."""
    # The caller is always thread 0, so that it gets the tasks whose data its cache may still hold.
    this_round = _round_at(read_word(pool + layout.POOL_ROUND), 0)
    number = 0 if pthread_self() == this_round.caller else fetch_and_add(pool + layout.POOL_ARRIVALS, 1)
    if number < this_round.threads:
        _take_tasks(target, pool, number)


@kernel
def _ask_for_huge_pages(address: int, size: int) -> None:
    """With small pages, a large new result costs more in page faults than in arithmetic."""
    start = (address + MAX_PAGE_BYTES - 1) & -MAX_PAGE_BYTES
    madvise(start, (address + size - start) & -MAX_PAGE_BYTES, MADV_HUGEPAGE)


@kernel
def _share_out(target: Target, pool: int, launch: Launch) -> None:
    workload, scratch = _workload(launch), _scratch(pool, 0)
    threads = min(launch.threads, workload.useful_threads)
    if threads == 1:
        _do_units(target, launch, scratch, 0, workload.units)
        return
    # If the last few units would leave half of the threads idle, all threads share each of them, part by part.
    shared_units = workload.units % threads if workload.parts > 1 and workload.units < 4 * threads else 0
    if 2 * shared_units > min(threads, workload.parts):
        shared_units = 0
    whole_units = workload.units - shared_units
    _run_round(target, pool, launch, ALL_STAGES, whole_units)
    for unit in range(whole_units, workload.units):
        _run_round(target, pool, launch, SUMMARIZE, unit)
        _call_kernel(target, launch, scratch, scratch, (unit, unit + 1), CONCLUDE, (0, 0))
        _run_round(target, pool, launch, FINISH, unit)


@subroutine
def _run_round(target: Target, pool: int, launch: Launch, stages: int, unit: int) -> None:
    """Do in parallel either all stages of the units before `unit`, or one stage of that unit's parts."""
    workload = _workload(launch)
    size, count = workload.parts_per_task, workload.parts
    if stages == ALL_STAGES:
        even_size = unit // (TASKS_PER_THREAD * launch.threads)
        size, count = max(workload.units_per_task, min(workload.max_units_per_task, even_size)), unit
    tasks = -(-count // size)
    threads = min(launch.threads, workload.useful_threads, tasks)
    if threads == 0 or stages & ~workload.idle_stages == 0:
        return
    this_round = Round(on_stack(launch), threads, tasks, size, stages, unit, pthread_self())
    write_word(pool + layout.POOL_ROUND, on_stack(this_round))
    for number in range(threads):
        write_word(_worker(pool, number) + layout.WORKER_CLAIMS, 0)
    if launch.start_team and threads > 1:
        write_word(pool + layout.POOL_ARRIVALS, 1)
        # Always ask for the whole team: OpenMP would end the threads left out, and start them again next time.
        call_address(launch.start_team, read_word(pool + layout.POOL_TEAM_ENTRY), pool, launch.threads, 0)
    else:
        _run_on_workers(target, pool, threads)


@kernel
def _run_on_workers(target: Target, pool: int, threads: int) -> None:
    for number in range(1, threads):
        if exchange(_worker(pool, number) + layout.WORKER_STATE, INVITED) == ASLEEP:
            release_lock(read_word(_worker(pool, number) + layout.WORKER_LOCK))
    _take_tasks(target, pool, 0)
    # No task is left. Cancel the invitations that were not taken up, and wait for the workers that took theirs.
    for number in range(1, threads):
        state = _worker(pool, number) + layout.WORKER_STATE
        if not (replace_if(state, INVITED, IDLE) or _wait_while(target, state, WORKING, YIELDS_BEFORE_CALLER_SLEEPS)):
            # The worker may have been preempted. Sleeping frees this core for it.
            while read_word(state) == WORKING:
                usleep(1)


@subroutine
def _take_tasks(target: Target, pool: int, number: int) -> None:
    """Do this thread's own range of tasks, whose data its cache may still hold, and then steal from the others."""
    this_round = _round_at(read_word(pool + layout.POOL_ROUND), 0)
    threads, tasks, stages, unit = this_round.threads, this_round.tasks, this_round.stages, this_round.unit
    launch, scratch, size = _launch_at(this_round.launch, 0), _scratch(pool, number), this_round.task_size
    for turn in range(threads):
        owner = (number + turn) % threads
        start, end = owner * tasks // threads, (owner + 1) * tasks // threads
        while True:
            # Steal from the far end, so that a task tends to stay with the same thread from call to call.
            claims = fetch_and_add(_worker(pool, owner) + layout.WORKER_CLAIMS, STOLEN if turn else 1)
            stolen, taken = divmod(claims, STOLEN)
            if start + taken + stolen >= end:
                break
            first = size * (end - 1 - stolen if turn else start + taken)
            if stages == ALL_STAGES:
                _do_units(target, launch, scratch, first, min(first + size, unit))
            else:
                parts = first, min(first + size, _workload(launch).parts)
                _call_kernel(target, launch, scratch, _scratch(pool, 0), (unit, unit + 1), stages, parts)


@kernel
def _do_units(target: Target, launch: Launch, scratch: int, first: int, end: int) -> None:
    _call_kernel(target, launch, scratch, scratch, (first, end), ALL_STAGES, (0, _workload(launch).parts))


@kernel
def _call_kernel(
    target: Target,
    launch: Launch,
    scratch: int,
    shared: int,
    units: tuple[int, int],
    stages: int,
    parts: tuple[int, int],
) -> None:
    args = launch.plan + interface.ARGS_AT
    task = Task(args, launch.scalars, launch.operands, scratch, shared, units[0], units[1], stages, parts[0], parts[1])
    mode = enter_float_mode(target, _workload(launch).flushes_subnormals)
    call_address(launch.kernel, on_stack(task))
    leave_float_mode(target, mode)


@kernel
def _wait_while(target: Target, address: int, state: int, yields: int) -> bool:
    """Spin while the word equals `state`, yielding the core now and then. False if it never changed."""
    for _ in range(yields):
        for _ in range(SPINS_BETWEEN_YIELDS):
            if read_word(address) != state:
                return True
            pause(target)
        sched_yield()
    return False


@kernel
def _workload(launch: Launch) -> Workload:
    return _workload_at(launch.plan + interface.WORKLOAD_AT, 0)


@kernel
def _slot(plan: int, operands: int, index: int) -> int:
    return operands + 8 * read_byte(plan + interface.SLOTS_AT + index)


@kernel
def _worker(pool: int, number: int) -> int:
    return pool + layout.POOL_WORKERS + number * layout.WORKER_BYTES


@kernel
def _scratch(pool: int, number: int) -> int:
    return read_word(_worker(pool, number) + layout.WORKER_SCRATCH)
