"""`conan-engine bench`."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import typer

from conan_cli.foreground import interruptible, server_messages
from conan_cli.options.client import ClientOptions
from conan_cli.options.groups import panel, with_groups
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.source import ModelOrServer, model_option, server_option
from conan_engine.errors import InputError, needs_extra
from conan_engine.files import atomic

if TYPE_CHECKING:
    from conan_bench.targets import Target
    from conan_bench.workload import Workload

_load = panel("Load")
_output = panel("Output")
_CONCURRENCY = "1,2,4,8,16,32"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class TargetOptions(ModelOrServer):
    """What to measure: a model file in this process, a model file on a server of its own, or a running server."""

    serve: Annotated[Literal["grpc", "http"] | None, model_option("Serve it on Triton, and use this protocol.")] = None
    timeout: Annotated[float, server_option("Seconds, after which a request has failed.")] = 10
    processes: Annotated[int, server_option("Processes that share the sending.", min=1, max=256)] = 1
    shared_memory: Annotated[bool, server_option("Let the client use it with a local server.")] = True
    model_only: ClassVar = [*ModelOrServer.model_only, "serve"]

    def check(self, model: Path | None) -> None:
        if not self.is_given(model):
            raise InputError("give either a model file or --url")
        if model and any(getattr(self, option.name) for option in fields(ClientOptions)):
            raise InputError("the TLS and token options go with --url")
        if model and not self.serve and (self.processes > 1 or model.is_dir()):
            raise InputError(f"{'a repository' if model.is_dir() else '--processes'} needs --serve grpc or http")

    def open(self, model: Path | None, workload: "Workload", stack: ExitStack) -> "Target":
        """Loads, serves or connects to the target, which `stack` then closes."""
        from conan_bench.targets import Target, server_target

        if model is None:
            url = str(self.url)
            options = {"model": self.name, **self.keywords()}
        elif self.serve:
            with needs_extra("serve"):
                from conan_export.serving import serve

            backend = None if self.backend == "auto" else self.backend  # a repository takes none
            server = stack.enter_context(serve(model, backend=backend, precision=self.precision))
            url = getattr(server, f"{self.serve}_url")
            options = {"model": server.model}
        else:
            engine = self.engine(model)
            return Target(engine, workload, backend=engine.backend, precision=engine.precision)
        options |= {"timeout": self.timeout, "shared_memory": self.shared_memory}
        return stack.enter_context(server_target(url, workload, self.processes, **options))


@dataclass(frozen=True)
class SweepOptions:
    """The fields of `Sweep`, with its lists as text."""

    concurrency: Annotated[
        str | None, _load(f"Requests in flight, for each step. Without --rate, {_CONCURRENCY}.", metavar="N,N,...")
    ] = None
    rate: Annotated[str | None, _load("Requests a second, for each step.", metavar="R,R,...")] = None
    p99: Annotated[float | None, _load("Find the highest rate within this p99 latency.", metavar="MS")] = None
    arrivals: Annotated[Literal["poisson", "even"], _load("How a rate's requests are spaced.")] = "poisson"
    senders: Annotated[int, _load("The most requests in flight at a rate.")] = 64
    duration: Annotated[float, _load("Seconds for each step.")] = 3
    warmup: Annotated[float, _load("Seconds of the same load before each step.")] = 0.5

    def keywords(self) -> dict[str, Any]:
        """Returns the arguments of `Sweep`."""
        concurrency = _CONCURRENCY if self.concurrency is None and self.rate is None else self.concurrency
        try:
            counts = [] if concurrency is None else list(map(int, concurrency.split(",")))
            rates = [] if self.rate is None else list(map(float, self.rate.split(",")))
        except ValueError:
            raise InputError("--concurrency takes whole numbers and --rate takes numbers, as in 1,4,16") from None
        return vars(self) | {"concurrency": counts, "rate": rates}


@with_groups
def bench(
    model: Annotated[
        Path | None, typer.Argument(help="A checkpoint, .onnx or .plan file; with --serve, a checkpoint or repository.")
    ] = None,
    rows: Annotated[str, _load("Rows in a template: 32, a range such as 4-64, or mixed.")] = "32",
    batch: Annotated[int, _load("Templates in a request.", min=1)] = 1,
    seed: Annotated[int, _load("For lengths, roles and arrival times.", min=0)] = 0,
    as_json: AsJson = False,
    output: Annotated[Path | None, _output("Write the JSON to this file.", "--output", "-o")] = None,
    plot: Annotated[Path | None, _output("Plot latency against throughput: .png, .svg or .pdf.")] = None,
    perf_input: Annotated[Path | None, _output("Measure nothing, and write the templates for perf_analyzer.")] = None,
    *,
    target_options: TargetOptions,
    sweep_options: SweepOptions,
) -> None:
    """Measure latency and throughput on generated templates, of a model or of a running server."""
    from conan_bench.sweep import Sweep
    from conan_bench.workload import Workload, write_perf_input

    target_options.check(model)
    sweep = Sweep(**sweep_options.keywords())
    workload = Workload(rows, batch, seed)
    outputs = [path for path in (output, plot, perf_input) if path]
    if perf_input and (output or plot):
        raise InputError("--perf-input measures nothing, so it doesn't go with --output or --plot")
    paths = [path.resolve() for path in (model, *outputs) if path]
    if len(set(paths)) < len(paths):
        raise InputError("the model and the outputs must be different files")
    for path in outputs:
        check_output(path)
    if plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise InputError(f"the plot's name must end in {', '.join(_PLOT_SUFFIXES)}")
        with needs_extra("report"):
            from conan_bench.plot import write_plot

    with interruptible(), server_messages(), ExitStack() as files:
        drafts = {path: files.enter_context(atomic(path)) for path in outputs}
        with ExitStack() as stack:
            target = target_options.open(model, workload, stack)
            if perf_input:
                widths = target.client.limits.widths if target.client else ()
                count = write_perf_input(target.requests, widths, drafts[perf_input])
                print(f"wrote {perf_input}: {count} templates")
                return
            report = sweep.run(target, lambda step: print(step, file=sys.stderr, flush=True))
        if as_json:
            print(report.to_json())
        else:
            report.print_table()
        if output:
            drafts[output].write_text(report.to_json() + "\n", encoding="ascii")
        if plot:
            write_plot(report, drafts[plot])
    if any(step.errors for step in report.steps):
        raise typer.Exit(1)
