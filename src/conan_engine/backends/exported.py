"""The backend that runs an exported graph, for both `onnx` and `tensorrt`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conan_engine import protocol
from conan_engine.backends.labels import Label
from conan_engine.result import Outputs
from conan_engine.templates import Templates

Infer = Callable[[protocol.Tensors], protocol.Tensors]


@dataclass(eq=False, repr=False)
class ExportedBackend:
    """A graph with the padded signature. A call is split into batches that fit its limits."""

    label: Label
    infer: Infer
    max_batch: int  # templates in a batch
    max_rows: int  # rows in a template
    max_batch_rows: int  # rows in a batch, with padding
    reopen: Callable[[], ExportedBackend]  # rebuilds the backend from the file's contents, when it is unpickled

    def __post_init__(self) -> None:
        self.config, self.fingerprint, self.precision = self.label.config, self.label.fingerprint, self.label.precision

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen, ()

    def run(self, templates: Templates) -> Outputs:
        """Runs the templates in padded batches of similar length."""
        templates = templates.on_host()
        outputs = Outputs.empty(templates)
        for group in protocol.groups(templates.lengths, self.max_batch, self.max_batch_rows):
            group.collect(self.infer(group.inputs(templates)), templates, outputs)
        outputs.refuse_zero_rows(templates)
        return outputs
