"""What `c.diagnostics()` returns for each host."""

from msgspec import Struct


class Unavailable(Struct, frozen=True):
    """Stands for a finding that could not be made. It is false, and prints as "n/a (reason)"."""

    reason: str

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        return f"n/a ({self.reason})"


Finding = str | Unavailable


class HostReport(Struct, frozen=True):
    """`packages` has the version of everything installed, and `probes` the user's own findings."""

    host: str
    python: Finding
    system: Finding
    cores: Finding
    memory: Finding
    disk: Finding
    devices: Finding
    packages: dict[str, str]
    probes: dict[str, Finding]
