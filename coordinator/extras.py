"""Saying which extra a feature needs, at the call that asks for it."""

from importlib.util import find_spec


def require(extra: str, feature: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            remedy = f"pip install 'closure-coordinator[{extra}]'"
            raise ModuleNotFoundError(f"{feature} needs {module}: {remedy}", name=module)
