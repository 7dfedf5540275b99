"""How kernels are compiled and cached, and what the target processor offers."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from conan_kernels.cpu.cache import CheckedCache

Function = TypeVar("Function", bound=Callable[..., Any])

_TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, processor, features
FEATURES = frozenset(feature[1:] for feature in _TARGET[2].split(",") if feature.startswith("+"))
LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4
"""The float32 values in one vector register."""
REGISTERS = 32 if "avx512f" in FEATURES or _TARGET[0].startswith(("aarch64", "arm64")) else 16
# LLVM leaves the dot product out of an Arm host's features, and infers it from the processor's name.
HAS_ARM_DOT = "dotprod" in FEATURES or _TARGET[1].startswith(("neoverse", "ampere1", "apple-m", "grace"))

# Kernels allocate nothing, so they go without reference counts, which threads would contend for.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A function that only other kernels call."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def entry(*arguments: Any) -> Callable[[Function], Function]:
    """A kernel that Python calls: compiled now, for these argument types alone, or else read from the cache."""

    def build(function: Function) -> Function:
        compiled = numba.njit(function, **_OPTIONS)
        with suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
            compiled._cache = CheckedCache(function, _build_digest())
        compiled.compile(arguments)
        compiled.disable_compile()
        return cast(Function, compiled)

    return build


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *values)`, which writes LLVM IR, callable from kernels without its first argument."""

    def build(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if signature.return_type == numba.void else result

        def define(*_: Any) -> Any:
            return signature, generate

        define.__name__, define.__doc__ = emit.__name__, emit.__doc__
        define.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return cast(Callable[..., Any], intrinsic(define))

    return build


def _build_digest() -> str:
    """Changes with the processor, and with the source of any kernel."""
    folder = Path(__file__).parent
    digest = hashlib.sha256(repr(_TARGET).encode())
    for source in sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
