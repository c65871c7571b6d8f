"""Each planted fault gets its cause and no other; sound kernels get none."""

import pytest
from check.catalogue import FAULTY, SOUND
from check.zoo import build

import halfmax as hm
from halfmax.verify.checking.verdict import FIXES

WIDTHS = [1, 2, 3, 4, 5, 8, 13, 16, 17, 33, 48, 96, 129, 256, 1000, 1025, 2000, 4097]


def try_fewer_lanes(monkeypatch):
    """Looking for a narrow sum at every lane count up to 1024 takes almost half of a check's time."""
    monkeypatch.setattr("halfmax.verify.checking.probes.accumulator.MAX_LANES", 64)


def rotated(entries):
    """Two ops for each kernel, with the ops and formats taken in turn."""
    for index, (causes, name, ops, formats, make) in enumerate(entries):
        for turn in (index, index + len(ops) // 2):
            op, dtype = ops[turn % len(ops)], formats[turn % len(formats)]
            yield pytest.param(causes.split(), make, op, dtype, turn, id=f"{causes}: {name}, {op}, {dtype}")


@pytest.mark.parametrize(("causes", "make", "op", "dtype", "seed"), list(rotated(FAULTY)))
def test_a_fault_gets_its_cause_and_no_other(causes, make, op, dtype, seed, monkeypatch):
    if "narrow-accumulator" not in causes:
        try_fewer_lanes(monkeypatch)
    # A float16 sum hides behind a bfloat16 result until the row is long.
    long = [73728] if "narrow-accumulator" in causes and dtype == "bfloat16" else []
    verdict = hm.check(make(op), op, dtype, seed=seed, widths=WIDTHS + long)
    assert [each.cause for each in verdict.findings] == causes, str(verdict)


@pytest.mark.parametrize(("causes", "make", "op", "dtype", "seed"), list(rotated(("", *s) for s in SOUND)))
def test_a_sound_kernel_passes(causes, make, op, dtype, seed, monkeypatch):
    is_thorough = seed % 4 == 0
    if not is_thorough:
        try_fewer_lanes(monkeypatch)
    verdict = hm.check(make(op), op, dtype, seed=seed, max_width=1100, widths=None if is_thorough else WIDTHS)
    assert verdict.ok, str(verdict)


ONE_OF_EACH = {causes: (formats[0], make) for causes, _, ops, formats, make in FAULTY[::-1] if "logsumexp" in ops}


@pytest.mark.parametrize("cause", FIXES)
def test_a_fault_in_a_loss_gets_its_cause(cause, monkeypatch):
    try_fewer_lanes(monkeypatch)
    dtype, make = ONE_OF_EACH[cause]
    op = "log_prob" if len(cause) % 3 == 0 else "cross_entropy"
    verdict = hm.check(make(op), op, dtype, widths=WIDTHS)
    assert [each.cause for each in verdict.findings] == [cause], str(verdict)


def test_a_loss_that_reads_the_wrong_target_fails():
    sound = build("cross_entropy")
    verdict = hm.check(lambda x, target: sound(x, x.argmax(-1)), "cross_entropy", widths=WIDTHS)
    assert [each.cause for each in verdict.findings] == ["wrong-values"]
    example = verdict.findings[0].example
    assert sound(*example.inputs.values())[example.index] == pytest.approx(example.expected, 1e-3)
    assert "target[0] = " in str(verdict) and "target" in verdict.to_dict()["findings"][0]["example"]["inputs"]


@pytest.mark.parametrize("cause", ["narrow-accumulator", "no-max-shift", "dropped-tail", "padding-in-sum"])
def test_a_fault_in_the_sum_of_an_entropy_is_found_but_not_named(cause):
    dtype, make = ONE_OF_EACH[cause]
    assert [each.cause for each in hm.check(make("entropy"), "entropy", dtype, widths=WIDTHS).findings] == [
        "wrong-values"
    ]


def test_every_cause_is_planted():
    assert {causes for causes, *_ in FAULTY} >= FIXES.keys()
