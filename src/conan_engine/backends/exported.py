"""What the `onnx` and `tensorrt` backends share: how a call is cut to fit an exported graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from conan_engine import protocol
from conan_engine.backends.labels import Label
from conan_engine.result import Outputs
from conan_engine.templates import Templates


class ExportedBackend:
    """Runs a graph with the wire's signature, on at most `max_batch` templates and `batch_rows` rows at a time.

    It pickles as `reopen`, which makes the same backend again from the file's contents.
    """

    def __init__(
        self,
        label: Label,
        infer: Callable[[protocol.Tensors], protocol.Tensors],
        max_batch: int,
        max_rows: int,
        batch_rows: int,
        reopen: Callable[[], ExportedBackend],
    ) -> None:
        self.config, self.fingerprint, self.precision = label.config, label.fingerprint, label.precision
        self.infer, self.max_batch, self.max_rows, self.batch_rows = infer, max_batch, max_rows, batch_rows
        self._reopen = reopen

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen, ()

    def run(self, templates: Templates) -> Outputs:
        templates = templates.on_host()
        outputs = Outputs.empty(templates)
        for group in protocol.groups(templates.lengths, self.max_batch, self.batch_rows):
            group.collect(self.infer(group.inputs(templates)), templates, outputs)
        outputs.refuse_zero_rows(templates)
        return outputs
