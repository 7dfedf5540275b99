"""The options of `conan-engine bench`: what is measured, which requests it gets, and when."""

from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from conan_cli.options.aggregator import ModelOrServer, model_option, server_option
from conan_cli.options.backends import precision_help
from conan_cli.options.client import ClientOptions
from conan_cli.options.data import DataOptions
from conan_cli.options.groups import panel
from conan_engine.backends import CHECKPOINT_BACKENDS, EXPORTS, check_backend, cuda_is_usable
from conan_engine.errors import InputError, MissingModelError, needs_extra

if TYPE_CHECKING:
    from conan_bench.sweep import Sweep
    from conan_bench.targets import Target
    from conan_bench.workload import Workload

_load = panel("Load")
_planning = panel("Planning")
_CONCURRENCY = "1,2,4,8,16,32"


@dataclass(frozen=True)
class TargetOptions(ModelOrServer):
    """What to measure: a model file in this process, a model file on a server of its own, or a running server."""

    precision: Annotated[
        str | None,
        model_option(f"{precision_help(CHECKPOINT_BACKENDS)} Several are set side by side.", metavar="P,P,..."),
    ] = None
    serve: Annotated[Literal["grpc", "http"] | None, model_option("Serve it on Triton, and use this protocol.")] = None
    timeout: Annotated[float, server_option("Seconds, after which a request has failed.")] = 10
    processes: Annotated[int, server_option("Processes that share the sending.", min=1, max=256)] = 1
    shared_memory: Annotated[
        bool | None, server_option("Use it with a local server. By default on with --url, and off with --serve.")
    ] = None
    client_batching: Annotated[
        bool, server_option("Let the calls of one process share requests.", "--client-batching")
    ] = False
    model_only: ClassVar = [*ModelOrServer.model_only, "serve"]

    def with_model(self, model: Path | None) -> Self:
        options = super().with_model(model)
        if not options.is_given():
            raise MissingModelError("give either a model file or --url")
        if model and any(getattr(self, option.name) for option in fields(ClientOptions)):
            raise InputError("the TLS and token options go with --url")
        if model and not self.serve:
            served = {"a repository": model.is_dir(), "--processes": self.processes > 1}
            served |= {"--shared-memory": bool(self.shared_memory), "--client-batching": self.client_batching}
            if given := [name for name in served if served[name]]:
                raise InputError(f"{given[0]} needs --serve grpc or http")
        return options

    def for_each_precision(self) -> list[Self]:
        """Returns these options once for each precision. One that can't run is refused before any is measured."""
        if self.model is None or self.precision is None or "," not in self.precision:
            return [self]
        if self.model.is_dir() or self.model.suffix.lower() in EXPORTS:
            raise InputError(f"{self.model} has its precision built in: several precisions need a checkpoint")
        backend = self.backend
        if backend == "auto" and not (self.serve and cuda_is_usable()):  # `serve` chooses one for each precision
            backend = "cuda" if cuda_is_usable() else "cpu"
        precisions = dict.fromkeys(map(str.strip, self.precision.split(",")))
        for precision in precisions:
            check_backend(backend, precision)
        return [replace(self, precision=precision) for precision in precisions]

    def open(self, workload: "Workload", stack: ExitStack) -> "Target":
        """Loads, serves or connects to the target, which `stack` then closes."""
        from conan_bench.targets import Target, server_target

        # A server allows shared memory only on request, as that opens /dev/shm to its clients.
        shared_memory = self.model is None if self.shared_memory is None else self.shared_memory
        if self.model is None:
            url = str(self.url)
            options = {"model": self.name, **self.keywords()}
        elif self.serve:
            with needs_extra("serve"):
                from conan_export.serving import serve

            serving = serve(
                self.model,
                backend=None if self.backend == "auto" else self.backend,  # a repository takes none
                precision=self.precision,
                check_row_norm=self.check_row_norm,
                shared_memory=shared_memory,
            )
            server = stack.enter_context(serving)
            url = getattr(server, f"{self.serve}_url")
            options = {"model": server.model}
        else:
            engine = self.load_engine()
            return Target(engine, workload, backend=engine.backend, precision=engine.precision)
        options |= {"timeout": self.timeout, "shared_memory": shared_memory, "batching": self.client_batching}
        target = stack.enter_context(server_target(url, workload, self.processes, **options))
        if self.precision:
            target.description["precision"] = self.precision
        return target


@dataclass(frozen=True)
class WorkloadOptions:
    """The templates to send: generated ones, or those of a data file."""

    rows: Annotated[str | None, _load("Rows in a template: 32 (the default), a range such as 4-64, or mixed.")] = None
    data: Annotated[Path | None, _load("Replay this data file, instead of generating rows.", metavar="FILE")] = None
    batch: Annotated[int, _load("Templates in a request.", min=1)] = 1
    seed: Annotated[int, _load("For lengths, roles, a file's order and arrival times.", min=0)] = 0

    def workload(self, reading: DataOptions) -> "Workload":
        """Returns the workload. `reading` says how to read the data file."""
        from conan_bench.workload import Workload

        if self.data is None:
            if reading != DataOptions():
                raise InputError("the options for reading data go with --data")
            return Workload(Workload.rows if self.rows is None else self.rows, self.batch, self.seed)
        if self.rows is not None:
            raise InputError("give either --rows or --data, not both")

        from conan_bench.replay import Replay

        return Replay.of(reading.load(self.data, media=False), str(self.data), self.batch, self.seed)


@dataclass(frozen=True)
class SweepOptions:
    """The fields of `Sweep` and of its `Sizing`, with the lists as text."""

    concurrency: Annotated[
        str | None, _load(f"Requests in flight, for each step. Without --rate, {_CONCURRENCY}.", metavar="N,N,...")
    ] = None
    rate: Annotated[str | None, _load("Requests a second, for each step.", metavar="R,R,...")] = None
    arrivals: Annotated[Literal["poisson", "even"], _load("How a rate's requests are spaced.")] = "poisson"
    senders: Annotated[int, _load("The most requests in flight at a rate.")] = 64
    duration: Annotated[float, _load("Seconds for each step.")] = 3
    warmup: Annotated[float, _load("Seconds of the same load before each step.")] = 0.5
    p99: Annotated[float | None, _planning("Find the highest rate within this p99 latency.", metavar="MS")] = None
    repeats: Annotated[int, _planning("Steps that confirm that rate.")] = 5
    target_rate: Annotated[
        float | None, _planning("Say how many servers this many requests a second need.", metavar="R")
    ] = None
    servers: Annotated[
        int | None, _planning("The target is missed if it needs more than these. By default, those measured.")
    ] = None
    headroom: Annotated[float, _planning("The share of a server's rate to leave unused.", metavar="PERCENT")] = 0

    def sweep(self) -> "Sweep":
        from conan_bench.sizing import Sizing
        from conan_bench.sweep import Sweep

        concurrency = _CONCURRENCY if self.concurrency is None and self.rate is None else self.concurrency
        try:
            counts = [] if concurrency is None else list(map(int, concurrency.split(",")))
            rates = [] if self.rate is None else list(map(float, self.rate.split(",")))
        except ValueError:
            raise InputError("--concurrency takes whole numbers and --rate takes numbers, as in 1,4,16") from None
        if self.target_rate is None and (self.servers is not None or self.headroom):
            raise InputError("--servers and --headroom go with --target-rate")
        sizing = None if self.target_rate is None else Sizing(self.target_rate, self.servers, self.headroom)
        given: dict[str, Any] = vars(self) | {"concurrency": counts, "rate": rates, "sizing": sizing}
        return Sweep(**{option.name: given[option.name] for option in fields(Sweep)})
