"""Compile `kernel.py` once for this CPU, and keep the result on disk.

numba has a cache of its own, but importing numba to read it costs every run and every spawned
worker half a second. The machine code alone loads in a twentieth of that.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs
from llvmlite import binding
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from stoker.console import log, say
from stoker.errors import UserError
from stoker.paths import write_whole
from stoker.project import NAME

HERE = Path(__file__).parent
_SOURCES = ("kernel.py", "simd.py", "machine_code.py")
_NAME = "make_batch"
_lock = threading.Lock()


def kernel() -> Callable[..., int]:
    """`kernel.make_batch`, as a function that releases the GIL."""
    with nullcontext() if _loaded.cache_info().currsize else _lock:
        return _loaded()


def folders() -> list[Path]:
    """This is code, so it is never kept in `data.cache_dir`, which others may be able to write."""
    in_user_cache = Path(platformdirs.user_cache_dir(NAME, False), "kernels")
    return [in_user_cache] if sys.dont_write_bytecode else [HERE / "__pycache__", in_user_cache]


@cache
def _loaded() -> Callable[..., int]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    sources = [(HERE / name).read_bytes() for name in _SOURCES]
    version = xxh3_128_hexdigest(ascii([sources, llvmlite.__version__, _cpu()]).encode())
    paths = [folder / f"kernel-{version}.o" for folder in folders()]
    code = next(filter(None, map(_read, paths)), None) or _save(_compile(), paths)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(_NAME)
    engine.detach()  # It is never freed, as a loader's thread may still be in the code at exit.
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 13)(address)


def _cpu() -> tuple[str, str, str]:
    features = ""
    with suppress(RuntimeError):  # LLVM cannot tell them on every OS.
        features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _machine() -> Any:
    triple, name, features = _cpu()
    target = binding.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, 3, relocation, "jitdefault", jit=True)


def _compile() -> bytes:
    import numba

    if numba.config.DISABLE_JIT:
        raise UserError(
            "The image code has to be compiled once for this CPU, and NUMBA_DISABLE_JIT forbids "
            "that. Run once without that variable; later runs do not need numba."
        )
    from stoker.images.compiled.kernel import SIGNATURE, make_batch

    say("compile", "the image code for this CPU, once")
    compiled = numba.cfunc(SIGNATURE, error_model="numpy")(make_batch)
    module, machine = binding.parse_assembly(compiled.inspect_llvm()), _machine()
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = _NAME
        elif not symbol.is_declaration:
            symbol.linkage = "internal"  # So that numba's support for errors and memory is dropped.
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    needed = [f.name for f in module.functions if f.is_declaration and "llvm." not in f.name]
    if needed:
        raise RuntimeError(f"kernel.py must not allocate, raise or call Python. It needs {needed}.")
    return machine.emit_object(module)


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if xxh3_128_digest(stored[16:]) == stored[:16]:
            return stored[16:]
    return None


def _save(code: bytes, paths: list[Path]) -> bytes:
    for path in paths:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_whole(path) as file:
                file.write(xxh3_128_digest(code) + code)
            return code
    log.info(f"{paths[-1].parent} cannot be written, so each run compiles the image kernel again.")
    return code
