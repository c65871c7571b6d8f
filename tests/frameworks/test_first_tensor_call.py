"""The first tensor call of a process loads the PyTorch front end, in whatever state the process is."""

import pytest
from support import run_python


def test_the_call_after_an_interrupted_one_works():
    source = """
        import itertools, signal, torch, halfmax as hm

        def interrupting(function):
            def call(library, *arguments, **options):
                result = function(library, *arguments, **options)
                if library.ns == "halfmax" and next(countdown) == 0:
                    signal.raise_signal(signal.SIGINT)
                return result
            return call

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name in ("define", "impl"):
            setattr(torch.library.Library, name, interrupting(getattr(torch.library.Library, name)))
        x, tracebacks = torch.zeros(2, 4), []  # An interactive session keeps the last traceback alive too.
        for registrations in range(100):
            countdown = itertools.count(registrations, -1)
            try:
                torch.vmap(hm.softmax)(x)
                break
            except KeyboardInterrupt as error:
                tracebacks.append(error)
        countdown = itertools.repeat(1)
        gradient = torch.vmap(torch.func.grad(hm.cross_entropy))(x, torch.tensor([0, 1]))
        print(bool(tracebacks), hm.softmax(x)[0, 0].item(), gradient[0, 0].item(), hm.softmax(x.to("meta")).shape[1])
    """
    assert run_python(source).split() == ["True", "0.25", "-0.75", "4"]


@pytest.mark.parametrize("in_the_parent", ["import halfmax", "pass"])
def test_a_forked_child_makes_it_after_the_parent_used_pytorchs_threads(in_the_parent):
    source = f"""
        import os, signal, torch
        {in_the_parent}
        torch.set_num_threads(2)
        x = torch.zeros(2000, 256)
        x.softmax(-1)
        if os.fork() == 0:
            signal.alarm(60)
            import halfmax as hm
            os._exit(0 if (hm.softmax(x).numpy() == 1 / 256).all() else 1)
        print(os.wait()[1])
    """
    assert run_python(source) == "0"
