"""Works out how many servers a target rate needs."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from conan_engine.errors import InputError, Setting

_MAX_RATE = 1e12


@dataclass(frozen=True)
class Sizing:
    """A rate to be served, and the servers that are to serve it."""

    target_rate: float  # requests a second
    servers: int | None = None  # by default, those that are measured
    headroom: float = 0  # the percentage of each server's rate that is left unused

    def __post_init__(self) -> None:
        if not 0 < self.target_rate <= _MAX_RATE:
            raise InputError(f"the target must be above 0 and at most {_MAX_RATE:g} a second", Setting("target_rate"))
        if self.servers is not None and self.servers < 1:
            raise InputError("there must be at least one server", Setting("servers"))
        if not 0 <= self.headroom < 100:
            raise InputError("the headroom must be a percentage from 0 to below 100", Setting("headroom"))

    def assess(self, rate: float | None, measured_servers: int) -> dict[str, Any]:
        """Returns the servers needed, given the `rate` that the measured ones sustained together, if any."""
        servers = self.servers or measured_servers
        each = needed = None
        if rate:
            each = rate / measured_servers * (100 - self.headroom) / 100
            needed = max(math.ceil(round(self.target_rate / each, 9)), 1)  # a rounding error must not add a server
        met = needed is not None and needed <= servers
        return asdict(self) | {"servers": servers, "rate_per_server": each, "servers_needed": needed, "met": met}
