"""What the clients, the served model and the exported graphs agree on.

- `signature`: the names, types and shapes of the tensors, in the padded signature and in the packed one.
- `mapped_rows`: how a packed request names rows in shared memory, instead of holding them.
- `limits`: the sizes that a served model accepts, as read from its Triton config.
- `grouping`: how the templates of a call are split into padded requests.
- `refusals`: how a refused template is reported in an error message.
- `self_test`: a fixed request, and the check of its answer.

It imports neither the client nor the server.
"""

from conan_engine.protocol.grouping import Group, fixed_widths, groups
from conan_engine.protocol.limits import MAX_SERVED_ROWS, Limits
from conan_engine.protocol.mapped_rows import MAPPED_ROWS, REGION_PREFIX, MappedRows
from conan_engine.protocol.refusals import STRICT, read_refusal, refusal_text
from conan_engine.protocol.self_test import check_self_test, self_test_request, self_test_rows
from conan_engine.protocol.signature import (
    MODEL_NAME,
    PACKED,
    PACKED_FP16,
    PADDED,
    SIGNATURES,
    Signature,
    Tensors,
    TensorSpec,
)

__all__ = [
    "MAPPED_ROWS",
    "MAX_SERVED_ROWS",
    "MODEL_NAME",
    "PACKED",
    "PACKED_FP16",
    "PADDED",
    "REGION_PREFIX",
    "SIGNATURES",
    "STRICT",
    "Group",
    "Limits",
    "MappedRows",
    "Signature",
    "TensorSpec",
    "Tensors",
    "check_self_test",
    "fixed_widths",
    "groups",
    "read_refusal",
    "refusal_text",
    "self_test_request",
    "self_test_rows",
]
