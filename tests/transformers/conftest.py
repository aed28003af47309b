import pytest

import coordinator


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("CI", "1")  # TRL looks for this one each time, and not only on import.


@pytest.fixture(autouse=True)
def one_thread(torch):
    """The stock Trainer runs in this process, and should round as the workers do."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def c():
    """Starting workers takes longer than any of these jobs, so the tests share two."""
    preload = ["coordinator.transformers", "transformers.models.gpt2.modeling_gpt2"]
    with coordinator.Coordinator(2, threads_per_worker=1, preload=preload) as c:
        yield c


@pytest.fixture
def both(c, tmp_path):
    """Trains the job that `make(folder)` gives with each Trainer, and returns ours first."""
    import transformers

    from tests.transformers.jobs import with_mixin

    def train(make, ours=None, stock=transformers.Trainer):
        (theirs := stock(**make(tmp_path / "stock"))).train()
        (mine := (ours or with_mixin(stock))(**make(tmp_path / "ours"), coordinator=c)).train()
        return mine, theirs

    return train
