"""The three decorators that compile CPU code, and the features of the target processor.

An `@intrinsic` writes LLVM IR, which is inlined into its caller. A `@kernel` is Python that Numba compiles, and that
calls intrinsics and other kernels. An `@entry_point` is a kernel that Python can call. It is cached on disk with all
that it calls, and by default releases the GIL. Model sizes are run-time values, so one build serves every model.
"""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import extending
from numba.core.registry import cpu_target

from conan_kernels.cpu.cache import CheckedCache

Function = TypeVar("Function", bound=Callable[..., Any])

_TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, processor, features
FEATURES = frozenset(feature[1:] for feature in _TARGET[2].split(",") if feature.startswith("+"))
LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4
"""The number of SIMD lanes: how many float32 values fit in one vector register."""
REGISTERS = 32 if "avx512f" in FEATURES or _TARGET[0].startswith(("aarch64", "arm64")) else 16
HAS_FLOAT16_CONVERSION = "f16c" in FEATURES
# LLVM leaves the dot product out of an Arm host's features, and infers it from the processor's name.
HAS_ARM_DOT = "dotprod" in FEATURES or _TARGET[1].startswith(("neoverse", "ampere1", "apple-m", "grace"))

# Kernels allocate nothing, so they go without reference counts, which threads would contend for.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compiles a function that only other kernels call."""
    return cast(Function, numba.njit(function, nogil=True, no_cpython_wrapper=True, **_OPTIONS))


def array_type(dtype: Any, ndim: int = 1, *, readonly: bool = False) -> Any:
    """Returns the Numba type of a contiguous array, as an argument of an entry point."""
    return numba.types.Array(dtype, ndim, "C", readonly=readonly)


def entry_point(*arguments: Any, nogil: bool = True) -> Callable[[Function], Function]:
    """Compiles a kernel that Python calls, at once and for these argument types alone, or loads it from the cache."""

    def decorate(function: Function) -> Function:
        compiled = numba.njit(function, nogil=nogil, **_OPTIONS)
        with suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
            compiled._cache = CheckedCache(function, _build_digest())
        compiled.compile(arguments)
        compiled.disable_compile()
        return cast(Function, compiled)

    return decorate


def intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `emit(builder, *values)`, which writes LLVM IR, into a function that kernels call with `*values`."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if signature.return_type == numba.void else result

        def typer(*_: Any) -> Any:
            return signature, codegen

        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return cast(Callable[..., Any], extending.intrinsic(typer))

    return decorate


def _build_digest() -> str:
    """Returns a hash that changes with the processor, and with the source of any kernel."""
    folder = Path(__file__).parent
    digest = hashlib.sha256(repr(_TARGET).encode())
    for source in sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
