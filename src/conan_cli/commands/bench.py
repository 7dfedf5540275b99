"""`conan-engine bench`."""

import math
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from conan_cli.foreground import interruptible, server_messages
from conan_cli.options.client import URL_HELP, ClientOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson
from conan_engine.errors import InputError, needs_extra
from conan_engine.files import atomic

if TYPE_CHECKING:
    from conan_bench.report import Report
    from conan_bench.step import Step
    from conan_bench.targets import Target
    from conan_bench.workload import Workload

_LOCAL, _REMOTE, _LOAD, _OUTPUT = "With a model file", "With a server", "Load", "Output"
_CONCURRENCY = "1,2,4,8,16,32"
_MAX_SENDERS = 4096
_PLOTS = (".png", ".svg", ".pdf")


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


@dataclass(frozen=True)
class Where:
    serve: Annotated[
        Literal["grpc", "http"] | None, _option(_LOCAL, "Serve the model on Triton, and call it over this protocol.")
    ] = None
    backend: Annotated[str | None, _option(_LOCAL, "auto (the default), cpu or cuda.")] = None
    precision: Annotated[str | None, _option(_LOCAL, "fp32 (the default), fp16 or int8.")] = None
    url: Annotated[str | None, _option(_REMOTE, URL_HELP)] = None
    name: Annotated[str, _option(_REMOTE, "The served model's name.")] = "conan"
    timeout: Annotated[float, _option(_REMOTE, "Seconds, after which a request has failed.")] = 10
    processes: Annotated[int, _option(_REMOTE, "Processes that share the sending.", min=1, max=256)] = 1
    shared_memory: Annotated[bool, _option(_REMOTE, "Let the client use it with a local server.")] = True

    def check(self, model: Path | None, access: ClientOptions) -> None:
        if (model is None) == (self.url is None):
            raise InputError("give either a model file or --url")
        if model is None and (self.serve or self.backend or self.precision):
            raise InputError("--serve, --backend and --precision go with a model file")
        if model is not None and access != ClientOptions():
            raise InputError("the TLS and token options go with --url")
        if model is not None and not self.serve and (self.processes > 1 or model.is_dir()):
            raise InputError(
                f"{'a repository' if model.is_dir() else '--processes'} needs --serve grpc or --serve http"
            )

    def open(self, model: Path | None, access: ClientOptions, workload: "Workload", stack: ExitStack) -> "Target":
        from conan_bench.targets import engine_target, server_target

        url, options = str(self.url), {"model": self.name, **(access.keywords() if model is None else {})}
        if model is not None and not self.serve:
            with needs_extra("serve"):
                from conan_engine import Engine

            return engine_target(Engine.load(model, self.backend or "auto", self.precision), workload)
        if model is not None:
            with needs_extra("serve"):
                from conan_export.serving import serve

            server = stack.enter_context(serve(model, backend=self.backend, precision=self.precision))
            url, options = getattr(server, f"{self.serve}_url"), {"model": server.model}
        options |= {"timeout": self.timeout, "shared_memory": self.shared_memory}
        return stack.enter_context(server_target(url, workload, self.processes, **options))


@dataclass(frozen=True)
class Plan:
    concurrency: Annotated[
        str | None,
        _option(_LOAD, f"Requests in flight, for each step. Without --rate, {_CONCURRENCY}.", metavar="N,N,..."),
    ] = None
    rate: Annotated[str | None, _option(_LOAD, "Requests a second, for each step.", metavar="R,R,...")] = None
    p99: Annotated[float | None, _option(_LOAD, "Find the highest rate within this p99.", metavar="MS")] = None
    arrivals: Annotated[Literal["poisson", "even"], _option(_LOAD, "How a rate's requests are spaced.")] = "poisson"
    senders: Annotated[int, _option(_LOAD, "The most requests in flight at a rate.", min=1, max=_MAX_SENDERS)] = 64
    duration: Annotated[float, _option(_LOAD, "Seconds for each step.")] = 3
    warmup: Annotated[float, _option(_LOAD, "Seconds of the same load before each step.")] = 0.5

    def read(self) -> tuple[list[int], list[float]]:
        """The concurrencies and the rates, after checking every option."""
        from conan_bench.sweep import check_rate

        if not (0 < self.duration <= 3600 and 0 <= self.warmup <= self.duration + 60):
            raise InputError("--duration must be above 0 and up to 3600, and --warmup from 0 to a minute beyond that")
        if self.p99 is not None and not 0 < self.p99 < math.inf:
            raise InputError("--p99 must be a positive number of milliseconds")
        concurrency = _CONCURRENCY if self.concurrency is None and self.rate is None else self.concurrency
        try:
            counts = [] if concurrency is None else list(map(int, concurrency.split(",")))
            rates = [] if self.rate is None else list(map(float, self.rate.split(",")))
        except ValueError:
            raise InputError("--concurrency takes whole numbers and --rate takes numbers, as in 1,4,16") from None
        if not all(1 <= count <= _MAX_SENDERS for count in counts):
            raise InputError(f"a concurrency must be from 1 to {_MAX_SENDERS}")
        for rate in rates:
            check_rate(rate, self.duration)
            check_rate(rate, max(self.duration, self.warmup))
        return counts, rates

    def run(self, target: "Target", workload: "Workload") -> "Report":
        from conan_bench.report import Report
        from conan_bench.sweep import Sweep

        counts, rates = self.read()
        even = self.arrivals == "even"
        sweep = Sweep(target, self.duration, self.warmup, self.senders, even, workload.seed, _progress)
        for count in counts:
            sweep.at_concurrency(count)
        for rate in rates:
            sweep.at_rate(rate)
        highest = None if self.p99 is None else sweep.highest_rate(self.p99)
        settings = {name: getattr(self, name) for name in ("arrivals", "senders", "duration", "warmup")}
        settings["processes"] = len(target.workers) + 1
        return Report(target.facts, asdict(workload), settings, sweep.steps, self.p99, highest)


@with_groups
def bench(
    model: Annotated[
        Path | None, typer.Argument(help="A checkpoint, .onnx or .plan file; with --serve, a checkpoint or repository.")
    ] = None,
    rows: Annotated[str, _option(_LOAD, "Rows in a template: 32, a range such as 4-64, or mixed.")] = "32",
    batch: Annotated[int, _option(_LOAD, "Templates in a request.", min=1)] = 1,
    seed: Annotated[int, _option(_LOAD, "For lengths, roles and arrival times.", min=0)] = 0,
    as_json: AsJson = False,
    output: Annotated[Path | None, _option(_OUTPUT, "Write the JSON to this file.", "--output", "-o")] = None,
    plot: Annotated[Path | None, _option(_OUTPUT, "Plot latency against throughput: .png, .svg or .pdf.")] = None,
    perf_input: Annotated[
        Path | None, _option(_OUTPUT, "Measure nothing, and write these templates as perf_analyzer's input.")
    ] = None,
    *,
    where: Where,
    plan: Plan,
    access: ClientOptions,
) -> None:
    """Measure latency and throughput on generated templates, of a model or of a running server."""
    from conan_bench.perf_input import write_perf_input
    from conan_bench.workload import Workload

    where.check(model, access)
    plan.read()
    workload = Workload(rows, batch, seed)
    _check_files(model, output, plot, perf_input)
    if plot:
        with needs_extra("report"):
            from conan_bench.plot import write_plot

    with interruptible(), server_messages(), ExitStack() as files:
        drafts = {path: files.enter_context(atomic(path)) for path in (output, plot, perf_input) if path}
        with ExitStack() as stack:
            target = where.open(model, access, workload, stack)
            if perf_input:
                widths = target.client.limits.widths if target.client else ()
                print(f"wrote {perf_input}: {write_perf_input(target.requests, widths, drafts[perf_input])} templates")
                return
            report = plan.run(target, workload)
        print(report.to_json()) if as_json else report.show()
        if output:
            drafts[output].write_text(report.to_json() + "\n", encoding="ascii")
        if plot:
            write_plot(report, drafts[plot])
    if any(step.failed for step in report.steps):
        raise typer.Exit(1)


def _check_files(model: Path | None, output: Path | None, plot: Path | None, perf_input: Path | None) -> None:
    if perf_input and (output or plot):
        raise InputError("--perf-input measures nothing, so it doesn't go with --output or --plot")
    if plot and plot.suffix.lower() not in _PLOTS:
        raise InputError(f"the plot's name must end in {', '.join(_PLOTS)}")
    paths = [path.resolve() for path in (model, output, plot, perf_input) if path]
    if len(set(paths)) < len(paths):
        raise InputError("the model and the outputs must be different files")
    for path in (output, plot, perf_input):
        if path and path.is_dir():
            raise InputError(f"can't write {path}: it is a folder")


def _progress(step: "Step") -> None:
    latency = f", p99 {step.latency_ms['p99']:,.2f} ms" if step.latency_ms else ""
    lost = f", {step.requests - step.answered:,} not answered" if step.answered < step.requests else ""
    print(f"{step.label}: {step.templates_per_second:,.0f} templates/s{latency}{lost}", file=sys.stderr, flush=True)
