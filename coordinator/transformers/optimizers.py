"""The script's optimizer, which never steps: its settings go to the hosted one, and its state is
fetched when it is used, and dropped at the next step.
"""

import copy
import weakref
from collections import UserDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from coordinator.transformers import devices, pickling, server
from coordinator.transformers.pickling import Packed, WhyUnsent
from coordinator.transformers.watch import are_identical
from coordinator.transformers.weights import Weights, checksum

MOMENTS = 2  # Messages are sized for a state of so many times its parameter.

# The script or a scheduler sets the first four, and the others travel by themselves.
_NOT_BUILT = "step", "zero_grad", "_opt_called", "_gradient_norm", "state", "param_groups"


def unwrapped(optimizer: Any) -> Any:
    """Accelerate wraps it once more for each call of `train`."""
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def refuse_own_step(optimizer: Any) -> None:
    """A scheduler puts a `step` on the instance too, which only notes that it was called."""
    step: Any = vars(optimizer).get("step")
    while _home(step) == "torch.optim.lr_scheduler":
        step = step.__wrapped__
    if step not in (None, type(optimizer).step) and not _home(step).startswith("torch."):
        raise ValueError(
            "the optimizer's `step` has been replaced on the instance, which the servers would not "
            "run. Use a step hook of the optimizer, or a subclass."
        )


def _home(function: Any) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__"))


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def described(optimizer: Any, why_unsent: WhyUnsent, *, groups: bool = True) -> Packed:
    """What `server.build_optimizer` takes."""
    own = {key: each for key, each in vars(optimizer).items() if key not in _NOT_BUILT}
    if groups:
        own["param_groups"] = [
            _settings_of(each) | {"params": each["params"]} for each in optimizer.param_groups
        ]
    return pickling.dumps(own, {id(optimizer): 0}, why_unsent)[0]


class _Elsewhere(UserDict[Any, Any]):
    """An optimizer's `state`, which fetches its items whenever they are needed."""

    def __init__(self, fetch: Callable[[], dict[Any, Any]]) -> None:
        self._fetch = fetch

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._fetch()

    def __missing__(self, key: Any) -> Any:
        return self.data[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.data.items())


class ScriptOptimizer:
    def __init__(
        self,
        optimizer: Any,
        weights: Weights,
        call: Callable[[Any], Any],
        why_unsent: WhyUnsent,
    ) -> None:
        self.optimizer = optimizer
        self._weights, self._call, self._why_unsent = weights, call, why_unsent
        self._parameters = parameters_of(optimizer)
        self._built = self._as_built()
        self._settings: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
        self._elsewhere = _Elsewhere(self._used)
        self._state: dict[Any, Any] | None = None
        self._checksums: object = None
        # The moments that have been fetched. One that outlives a step is held by the user's code.
        self._given: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        hooks = (vars(optimizer)[f"_optimizer_step_{when}_hooks"] for when in ("pre", "post"))
        self.has_hooks = any(hooks)

    def is_as_hosted(self, optimizer: Any) -> bool:
        return (
            optimizer is self.optimizer
            and len(optimizer.param_groups) == len(self._settings)
            and are_identical(parameters_of(optimizer), self._parameters)
            and self._as_built() == self._built
        )

    def push(self) -> None:
        now = self.settings()
        changed = [
            {key: each for key, each in new.items() if key not in old or _differ(each, old[key])}
            for old, new in zip(self._settings, now, strict=True)
        ]
        if any(changed):
            self._call(partial(server.write_settings, changed))
            self._settings = now
        if (own := self.optimizer.state) is not self._elsewhere:  # It is new, or has been loaded.
            self._send(own)
            self._keep(own)
            self.optimizer.state = self._elsewhere
        elif self._state is not None and self._checksums != self._summed():
            self._send(self._state)
            self._keep(self._state)

    def drop_state(self) -> None:
        self._state = None

    def note_step(self) -> None:
        if self.has_hooks or not type(self.optimizer).__module__.startswith("torch.optim."):
            packed = self._call(server.read_settings)
            (groups, attributes), _ = pickling.loads(packed, (), devices.HOST)
            for group, settings in zip(self.optimizer.param_groups, groups, strict=True):
                group.update(settings)
            vars(self.optimizer).update(attributes)
            self._settings, self._built = self.settings(), self._as_built()
        if self._given:
            self._fetched()

    def fetch(self) -> None:
        if self.optimizer.state is self._elsewhere:
            self._fetched()

    def close(self) -> None:
        """Without a fetch before this, the optimizer is left with no state."""
        if self.optimizer.state is self._elsewhere:
            self.optimizer.state = defaultdict(dict, self._state or {})

    def _used(self) -> dict[Any, Any]:
        self._weights.on_use(self._parameters[0], False)
        return self._fetched()

    def _fetched(self) -> dict[Any, Any]:
        if self._state is None:
            state, tensors = defaultdict[Any, Any](dict), self._weights.tensors
            places = [self._weights.places[id(each)] for each in self._parameters]
            for part in [[-1], *self._weights.in_messages(places, MOMENTS)]:
                packed = self._call(partial(server.read_state, part))
                state.update(pickling.loads(packed, tensors, devices.HOST)[0])
            for owner, moments in state.items():
                for key, value in moments.items() if isinstance(moments, dict) else ():
                    if (held := self._given.get((id(owner), key))) is not None:
                        moments[key] = held.set_(value)
            self._keep(state)
        assert self._state is not None
        return self._state

    def _keep(self, state: dict[Any, Any]) -> None:
        self._state = state
        self._checksums = self._summed()
        self._given.clear()
        for owner, moments in state.items():
            for key, value in moments.items() if isinstance(moments, dict) else ():
                if isinstance(value, Tensor):
                    self._given[id(owner), key] = value

    def _summed(self) -> object:
        packed, _ = pickling.dumps(self._state, self._weights.places)
        return packed.data, [*map(checksum, packed.tensors)]

    def _send(self, state: dict[Any, Any]) -> None:
        places, tensors = self._weights.places, self._weights.tensors
        parts = [{key: each for key, each in state.items() if id(key) not in places}]
        own = [places[id(key)] for key in state if id(key) in places]
        for part in self._weights.in_messages(own, MOMENTS):
            parts.append({tensors[at]: state[tensors[at]] for at in part})
        for number, each in enumerate(parts):
            packed, _ = pickling.dumps(each, places)
            packed = packed._replace(tensors=[tensor.cpu() for tensor in packed.tensors])
            self._call(partial(server.write_state, packed, number == 0))

    def _as_built(self) -> object:
        packed = described(self.optimizer, self._why_unsent, groups=False)
        return packed.data, [*map(id, packed.tensors)]

    def settings(self) -> list[dict[str, Any]]:
        return [*map(_settings_of, self.optimizer.param_groups)]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(group[key]) for key in group if key != "params"}


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not first.equal(second)
    return bool(first != second)
