"""What the clients, the served model and the exported graphs agree on.

- `signature`: the names, types and shapes of the tensors, for padded rows, packed rows and crops.
- `crops`: the check of templates of aligned crops.
- `mapped_rows`: how a packed request names rows in shared memory, instead of holding them.
- `limits`: the sizes that a served model accepts, as read from its Triton config.
- `grouping`: how the templates of a call are split into padded requests.
- `refusals`: how a refused template is reported in an error message.
- `self_test`: a fixed request, and the check of its answer.

It imports neither the client nor the server.
"""

from conan_engine.protocol.crops import MAX_CROPS, read_crops
from conan_engine.protocol.grouping import Group, fixed_widths, groups
from conan_engine.protocol.limits import MAX_SERVED_ROWS, Limits
from conan_engine.protocol.mapped_rows import (
    CUDA_HOLDER,
    IDLE_SECONDS,
    MAPPED_ROWS,
    NAME_BYTES,
    REGION_PREFIX,
    MappedRows,
    output_bytes,
)
from conan_engine.protocol.refusals import FOREIGN_SEAL, STRICT, read_refusal, refusal_text
from conan_engine.protocol.self_test import (
    check_crops_test,
    check_self_test,
    self_test_crops,
    self_test_request,
    self_test_rows,
)
from conan_engine.protocol.signature import (
    CROP_SHAPE,
    CROPS,
    MODEL_NAME,
    PACKED,
    PACKED_FP16,
    PADDED,
    RECOGNISER,
    RECOGNISER_FILE,
    RECOGNISER_HASH,
    SEALED,
    SIGNATURES,
    Signature,
    Tensors,
    TensorSpec,
)

__all__ = [
    "CROPS",
    "CROP_SHAPE",
    "CUDA_HOLDER",
    "FOREIGN_SEAL",
    "IDLE_SECONDS",
    "MAPPED_ROWS",
    "MAX_CROPS",
    "MAX_SERVED_ROWS",
    "MODEL_NAME",
    "NAME_BYTES",
    "PACKED",
    "PACKED_FP16",
    "PADDED",
    "RECOGNISER",
    "RECOGNISER_FILE",
    "RECOGNISER_HASH",
    "REGION_PREFIX",
    "SEALED",
    "SIGNATURES",
    "STRICT",
    "Group",
    "Limits",
    "MappedRows",
    "Signature",
    "TensorSpec",
    "Tensors",
    "check_crops_test",
    "check_self_test",
    "fixed_widths",
    "groups",
    "output_bytes",
    "read_crops",
    "read_refusal",
    "refusal_text",
    "self_test_crops",
    "self_test_request",
    "self_test_rows",
]
