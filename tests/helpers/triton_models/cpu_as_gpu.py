"""The faulty model, to which a CUDA IPC handle is the path of a file. See `test_client_cuda.cpu_as_gpu`."""

import numpy as np

import triton_python_backend_utils  # noqa: F401  # isort: skip  # it sets the path that finds the rest
import torch

from conan_engine import cuda_memory
from conan_engine.serving import client_memory
from helpers.triton_models.faulty import TritonPythonModel  # noqa: F401

client_memory.runs_on_gpu = lambda: True
cuda_memory.open_handle = lambda handle: torch.from_numpy(np.memmap(handle.decode().strip(), mode="r+"))
cuda_memory.pin = lambda _: None
