"""Giving an object other attributes for a while."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from coordinator.transformers.pickling import Override


def overridden(trainer: Any, **methods: Any) -> AbstractContextManager[None]:
    """The script's trainer has these methods for a while, and the workers' copies their own."""
    overrides = {name: Override(each, getattr(trainer, name)) for name, each in methods.items()}
    return replaced(trainer, **overrides)


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """An instance's own attribute comes before every class's, so even before a user's override."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
