"""The options of `export` and `serve` that say how Triton runs the model."""

from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Annotated

from conan_cli.options.groups import panel
from conan_engine.errors import needs_extra

if TYPE_CHECKING:
    from conan_export.repository import Layout

_option = panel("In Triton")


@dataclass(frozen=True)
class LayoutOptions:
    """The fields of `Layout`, in the same order, as options."""

    name: Annotated[str | None, _option("The model's name; conan by default.")] = None
    model_version: Annotated[int | None, _option("Its version; 1 by default.")] = None
    max_batch: Annotated[int | None, _option("The most templates in a batch: 1,024; onnx 256; a plan 64.")] = None
    queue_delay_us: Annotated[int | None, _option("Microseconds to wait for a fuller batch; 0 by default.")] = None
    instances: Annotated[int | None, _option("Instances on each GPU, or on the CPU; 1 by default.")] = None
    max_queue: Annotated[int | None, _option("The most requests that wait: 256; no limit for onnx or a plan.")] = None

    def layout(self) -> "Layout":
        """Returns the options as a `Layout`, which checks them."""
        with needs_extra("serve"):
            from conan_export.repository import Layout
        return Layout(*astuple(self))
