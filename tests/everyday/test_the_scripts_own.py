"""The functions and classes of a real `__main__`, in workers that have never run it."""

import textwrap

import pytest

from tests.support import run_script


@pytest.fixture
def check(tmp_path):
    """Runs `body` in the block of a coordinator `c`, in a script that begins with `top`."""

    def check(top, body):
        indented = textwrap.indent(textwrap.dedent(body), "    ")
        block = f"with coordinator.Coordinator(1) as c:\n{indented}"
        run_script(tmp_path, f"import coordinator\n{textwrap.dedent(top)}\n{block}")

    return check


def test_plain_pickle_finds_them(check):
    check(
        """
        import pickle
        class Config:
            class Inner: ...
        def square(x): return x * x
        def first(): return pickle.dumps(square)
        def second(): return pickle.dumps([Config(), Config.Inner(), square, second])
        """,
        """
        for _ in range(2):
            assert pickle.loads(c.schedule(first).fetch()) is square
            config, inner, *functions = pickle.loads(c.schedule(second).fetch())
            assert [type(config), type(inner), *functions] == [Config, Config.Inner, square, second]
        ours = square
        assert c.schedule(lambda: square).fetch()(3) == 9 and square is ours
        """,
    )


def test_one_that_no_closure_has_brought_is_explained(check):
    check(
        "import pickle, pytest\nclass Config: ...",
        """
        with pytest.raises(AttributeError, match="Name the class or function in the closure"):
            c.schedule(pickle.loads, pickle.dumps(Config())).fetch()
        """,
    )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_closures_own_pool_runs_them(check, method):
    check(
        f"""
        import concurrent.futures, dataclasses, multiprocessing
        @dataclasses.dataclass
        class Point:
            x: int
        def double(point): return Point(2 * point.x)
        def outer():
            context = multiprocessing.get_context("{method}")
            with context.Pool(1) as pool:
                once = pool.apply(double, [Point(1)])
            with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
                return executor.submit(double, once).result()
        """,
        "assert c.schedule(outer).fetch() == Point(4)",
    )


STANDARD = """
    import dataclasses, enum, functools
    class Planet(enum.Enum):
        EARTH = 6.0, 6.4
        HOME = 6.0, 6.4
        def __init__(self, mass, radius): self.mass = mass
    @dataclasses.dataclass
    class Box:
        side: int
        @functools.cached_property
        def volume(self): return self.side ** 3
        @functools.singledispatchmethod
        def holds(self, thing): return False
        @holds.register
        def _(self, thing: int): return thing <= self.volume
    @functools.singledispatch
    def size(thing): return 1
    @size.register
    def _(thing: list): return sum(map(size, thing))
    @functools.cache
    def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
    def facts(planet, box, size, fib):
        default = dataclasses.fields(box)[0].default
        return (planet.mass, list(type(planet).__members__), box.volume, box.holds(8),
                size([0, [0, 0]]), fib(30), default is dataclasses.MISSING)
    EXPECTED = (6.0, ["EARTH", "HOME"], 8, True, 3, 832040, True)
"""


def test_what_the_standard_library_makes_of_them_arrives_intact(check):
    check(STANDARD, "assert c.schedule(facts, Planet.EARTH, Box(2), size, fib).fetch() == EXPECTED")


def test_a_checkpoint_keeps_them_for_a_program_that_lacks_them(check, tmp_path):
    keeper = """
    class Keeper:
        def keep(self, *things): self.things = things
        def apply(self): return self.things[0](*self.things[1:])
    """
    check(
        STANDARD + keeper,
        """
        (keeper := c.host(Keeper)).keep(facts, Planet.EARTH, Box(2), size, fib)
        c.checkpoints("run").save()
        """,
    )
    check(
        keeper + STANDARD[STANDARD.index("\n    EXPECTED") :],
        """
        keeper = c.host(Keeper)
        c.checkpoints("run").restore()
        assert keeper.apply() == EXPECTED
        """,
    )


def test_an_enum_that_would_be_altered_is_refused_by_name(check):
    check(
        """
        import enum, pytest
        class Level(int, enum.Enum):
            def __new__(cls, number, name):
                member = int.__new__(cls, number)
                member._value_ = name
                return member
            LOW = 1, "low"
        """,
        """
        with pytest.raises(coordinator.SerializationError, match="Level.* can be imported"):
            c.schedule(int, Level.LOW)
        """,
    )


COMPILED = {
    "jax": """
        import jax, os
        @jax.jit
        def scaled(x):
            os.environ["TRACES"] = os.getenv("TRACES", "") + "+"
            return SCALE * x
        def step(): return float(scaled(1.0)), len(os.environ["TRACES"])
    """,
    "numba": """
        import numba, os
        @numba.njit
        def scaled(x): return SCALE * x
        def step():
            os.environ["TRACES"] = os.getenv("TRACES", "") + "+" * (not scaled.signatures)
            return scaled(1.0), len(os.environ["TRACES"])
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("library", COMPILED)
def test_a_compiled_function_is_compiled_once_in_a_worker(check, library):
    pytest.importorskip(library)
    check(
        COMPILED[library],
        f"""
        SCALE = 2
        seen = [c.schedule(step).fetch() for _ in range(5)]
        assert seen == [(2, 1)] * 5, seen
        SCALE = 3
        assert c.schedule(step).fetch()[0] == {2 if library == "numba" else 3}  # numba freezes it.
        """,
    )


@pytest.mark.slow
def test_torch_compile_is_refused_with_a_remedy_that_compiles_once(check, torch):
    check(
        """
        import os, pytest, torch
        def counting(graph, inputs):
            os.environ["TRACES"] = os.getenv("TRACES", "") + "+"
            return graph
        def double(x): return 2 * x
        def step(fn): return float(fn(torch.ones(()))), len(os.environ["TRACES"])
        """,
        """
        with pytest.raises(coordinator.SerializationError, match="is compiled.*per_worker"):
            c.schedule(step, torch.compile(double, backend=counting))
        compiled = c.per_worker(lambda _: torch.compile(double, backend=counting))
        assert [c.schedule(step, compiled).fetch() for _ in range(3)] == [(2, 1)] * 3
        """,
    )


@pytest.mark.slow
def test_torch_saves_the_scripts_module_and_a_server_takes_the_default_dtype(torch, tmp_path):
    source = """
        import torch, coordinator, coordinator.torch
        class Net(torch.nn.Linear): ...
        def double(*_): torch.set_default_dtype(torch.float64)
        with coordinator.Coordinator(1, setup=double, server_setup=double) as c:
            c.schedule(lambda: torch.save(Net(1, 1), "net.pt")).fetch()
            assert type(torch.load("net.pt", weights_only=False)) is Net
            sgd = lambda net: torch.optim.SGD(net.parameters())
            model = coordinator.torch.host(c, lambda: Net(1, 1), sgd)
            print(model.state_dict()["weight"].dtype)
    """
    assert run_script(tmp_path, source) == "torch.float64\n"
