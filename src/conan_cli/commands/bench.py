"""`conan-engine bench`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.foreground import interruptible
from conan_cli.options.bench import SweepOptions, TargetOptions, WorkloadOptions
from conan_cli.options.data import DataOptions
from conan_cli.options.groups import panel, with_groups
from conan_cli.options.output import AsJson, check_output
from conan_cli.output.stderr import note
from conan_engine.errors import InputError, needs_extra
from conan_engine.files import atomic

_output = panel("Output")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NO_SHARED_MEMORY = (
    "shared memory went unused: it takes a local server that allows it, and large requests (see --batch)"
)
_MISSED_TARGET = 3  # the exit status; 1 is for an error, and 2 for wrong usage


@with_groups
def bench(
    model: Annotated[
        Path | None, typer.Argument(help="A checkpoint, .onnx or .plan file; with --serve, a checkpoint or repository.")
    ] = None,
    as_json: AsJson = False,
    output: Annotated[Path | None, _output("Write the JSON to this file.", "--output", "-o")] = None,
    plot: Annotated[Path | None, _output("Plot latency against throughput: .png, .svg or .pdf.")] = None,
    perf_input: Annotated[Path | None, _output("Measure nothing, and write the templates for perf_analyzer.")] = None,
    *,
    workload_options: WorkloadOptions,
    sweep_options: SweepOptions,
    target_options: TargetOptions,
    reading: DataOptions,
) -> None:
    """Measure the latency and throughput of a model or of a running server, on generated or real templates."""
    from conan_bench.comparison import Comparison
    from conan_bench.workload import write_perf_input

    variants, sweep = target_options.with_model(model).for_each_precision(), sweep_options.sweep()
    outputs = [path for path in (output, plot, perf_input) if path]
    if perf_input and (output or plot or sweep.p99):
        raise InputError("--perf-input measures nothing, so it doesn't go with --output, --plot or --p99")
    paths = [path.resolve() for path in (model, *outputs) if path]
    if len(set(paths)) < len(paths):
        raise InputError("the model and the outputs must be different files")
    for path in outputs:
        check_output(path, *(reading.inputs(workload_options.data) if workload_options.data else ()))
    if plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise InputError(f"the plot's name must end in {', '.join(_PLOT_SUFFIXES)}")
        with needs_extra("report"):
            from conan_bench.plot import write_plot
    workload = workload_options.workload(reading)

    with interruptible(), ExitStack() as files:
        drafts = {path: files.enter_context(atomic(path)) for path in outputs}
        reports, vectors, is_comparison = [], [], len(variants) > 1
        for variant in variants:  # one at a time, so that they don't share the cores
            with ExitStack() as stack:
                target = variant.open(workload, stack)
                if is_comparison or workload_options.data:
                    vectors.append(target.send_each())
                if perf_input:
                    widths = target.client.limits.widths if target.client else ()
                    count = write_perf_input(target.requests, widths, drafts[perf_input])
                    print(f"wrote {perf_input}: {count} templates")
                    return
                if is_comparison:
                    print(f"{variant.precision}:", file=sys.stderr)
                reports.append(sweep.run(target, lambda step: print(step, file=sys.stderr, flush=True)))
        if target_options.shared_memory and not all(report.target["shared_memory"] for report in reports):
            note(_NO_SHARED_MEMORY)
        result = Comparison(reports, vectors) if is_comparison else reports[0]
        text = json.dumps(result.to_dict(), indent=2)
        if as_json:
            print(text)
        else:
            result.print_table()
        if output:
            drafts[output].write_text(text + "\n", encoding="ascii")
        if plot:
            write_plot(reports, drafts[plot])
    if any(step.errors for report in reports for step in report.steps):
        raise typer.Exit(1)
    if any(report.missed_target for report in reports):
        raise typer.Exit(_MISSED_TARGET)
