"""Compile the code in this folder once for this CPU, check it, and keep the result on disk.

numba has a cache of its own, but importing numba to read that cache costs every run and every
spawned worker half a second. The machine code alone loads in a twentieth of that time.
"""

import ctypes
import os
import pkgutil
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import llvmlite
import numpy as np
import platformdirs
from llvmlite import binding
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from stoker.core.console import log, say
from stoker.core.errors import UserError
from stoker.core.paths import NAME, write_whole
from stoker.images.compiled.instructions import BYTES, INSTRUCTION, PACKED, PLANAR, Filter, Op

HERE = Path(__file__).parent
# Each function's file, its number of arguments, and whether it releases the GIL. Short functions
# keep the GIL, because taking it back would delay the training thread for longer than they run.
_FUNCTIONS = {
    "run_instructions": ("kernel", 12, True),
    "move_masks": ("warp", 10, True),
    "draw_instructions": ("draws", 8, False),
    "locate_rows": ("stored", 10, False),
    "measure_tiled": ("stored", 2, False),
    "count_tiles": ("stored", 4, False),
    "join_tiles": ("stored", 6, True),
    "cut_boxes": ("stored", 6, True),
}
# The C library functions that the code may call, which every process has already loaded.
_OF_C_LIBRARY = {"cos", "exp", "floorf", "fmod", "log", "pow", "sin", "sqrt", "tan"}
_lock = threading.Lock()


def gives_known_answers(kernel: SimpleNamespace) -> bool:
    """Return True if the kernel crops, resizes, warps and normalises a test image correctly.

    The image is a ramp in each channel. Any correct resize of a ramp is a ramp too, so the answer
    is a formula, apart from the outermost pixels.
    """
    slopes, side = np.array([[2.0, 0.0], [0.0, 2.0], [1.0, 1.0]]), 40
    image = np.ascontiguousarray(np.dstack([*np.mgrid[:100, :120]]) @ slopes.T, np.uint8)
    centres = np.dstack([*np.mgrid[:side, :side][::-1] + 0.5, np.ones((side, side))])
    # A plain copy, a mild reduction, two antialiased ones, an enlargement, and two warps.
    boxes = [(5, 7, 40, 40), (3, 2, 45, 47), (0, 0, 100, 120), (9, 9, 60, 50), (50, 60, 21, 30)]
    steps = np.zeros((len(boxes) + 2, 2), INSTRUCTION)
    first = steps[:, 0]
    for name in ("height", "width", "full_height", "full_width"):
        steps[name] = side
    for step, (top, left, rows, columns) in zip(first, boxes, strict=False):
        step["top"], step["left"], step["rows"], step["columns"] = top, left, rows, columns
        step["matrix"] = [[columns / side, 0, left], [0, rows / side, top], [0, 0, 1]]
    first["op"], first["bias"] = [Op.MOVE, *[Op.RESIZE] * 4, Op.WARP, Op.WARP], 0.5
    first["kind"] = [
        0,
        *[Filter.MIXED_LINEAR] * 2,
        *[Filter.ANTIALIASED_CUBIC] * 2,
        Filter.LINEAR,
        Filter.CUBIC,
    ]
    first["is_precise"][2], first["matrix"][-2:] = 1, [[0.8, 0.6, 10], [-0.6, 0.8, 40], [0, 0, 1]]
    places = np.einsum("nij,yxj->nyxi", first["matrix"], centres)
    expected = (places[..., 1::-1] - 0.5) @ slopes.T

    table = np.tile(np.array([image.ctypes.data, *image.shape[:2]], np.int64), (len(steps), 1))
    scale_and_shift = np.array([[0.5, 0.25, 2.0], [-1.0, 0.0, 3.0]], np.float32)
    room = np.empty(1 << 22, np.uint8)
    for form in (BYTES, PACKED, PLANAR):
        out = np.zeros((len(steps), side, side, 3), np.uint8 if form == BYTES else np.float32)
        targets = out.ctypes.data + np.arange(len(out), dtype=np.int64) * out.strides[0]
        if kernel.run_instructions(
            *(len(steps), table.ctypes.data, 3, steps.ctypes.data, 2, form, 0),
            *(scale_and_shift.ctypes.data, targets.ctypes.data, 0, room.ctypes.data, len(room)),
        ):
            return False
        made = out.reshape(-1, 3, side, side).transpose(0, 2, 3, 1) if form == PLANAR else out
        levels = made if form == BYTES else (made - scale_and_shift[1]) / scale_and_shift[0]
        if not (np.abs(levels - expected)[:, 3:-3, 3:-3] <= 1.5).all():
            return False
    return True


@cache
def kernel() -> SimpleNamespace:
    """Return the compiled functions, which take and return integers."""
    with _lock:
        return _loaded()


def folders() -> list[Path]:
    """Return the folders in which the machine code may be cached.

    Code is never kept in `data.cache_dir`, because other users may be able to write there.
    """
    in_user_cache = Path(platformdirs.user_cache_dir(NAME, False), "kernels")
    return [in_user_cache] if sys.dont_write_bytecode else [HERE / "__pycache__", in_user_cache]


@cache
def _loaded() -> SimpleNamespace:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    sources = [path.read_bytes() for path in sorted(HERE.glob("*.py"))]
    version = xxh3_128_hexdigest(ascii([sources, llvmlite.__version__, _cpu()]).encode())
    paths = [folder / f"kernel-{version}.o" for folder in folders()]
    return _linked(next(filter(None, map(_read, paths)), None) or _save(_checked_code(), paths))


def _checked_code() -> bytes:
    """Compile for this CPU, or for any CPU of its kind if that code computes a wrong answer."""
    code = _compile(_machine())
    if gives_known_answers(_linked(code)):
        return code
    log.warning(
        f"The image code that was compiled for this CPU ({_cpu()[1]}) computes wrong pixels, so "
        "slower code is used, which needs none of the CPU's special instructions."
    )
    code = _compile(_machine(is_generic=True))
    if gives_known_answers(_linked(code)):
        return code
    raise UserError(
        f"llvmlite {llvmlite.__version__} compiles the image code wrongly on this machine. Install "
        "the versions of numba and llvmlite that constraints.txt names."
    )


def _linked(code: bytes) -> SimpleNamespace:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    functions = {}
    for name, (_, arguments, releases_gil) in _FUNCTIONS.items():
        kind = ctypes.CFUNCTYPE if releases_gil else ctypes.PYFUNCTYPE
        functions[name] = kind(*[ctypes.c_int64] * (1 + arguments))(
            engine.get_function_address(name)
        )
    # The code is never freed, because a loader thread may still be running it at exit.
    engine.detach()
    return SimpleNamespace(**functions)


def _cpu() -> tuple[str, str, str]:
    """Return the target triple, name and features of this CPU, or those in `NUMBA_CPU_*`."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return binding.get_process_triple(), name, os.environ.get("NUMBA_CPU_FEATURES", "")
    features = ""
    with suppress(RuntimeError):  # LLVM cannot detect the features on every OS.
        features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _machine(is_generic: bool = False) -> binding.TargetMachine:
    triple, name, features = (_cpu()[0], "generic", "") if is_generic else _cpu()
    target = binding.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, 3, relocation, "jitdefault", jit=True)


def _compile(machine: binding.TargetMachine) -> bytes:
    import numba

    if numba.config.DISABLE_JIT:
        raise UserError(
            "The image code has to be compiled once for this CPU, and NUMBA_DISABLE_JIT forbids "
            "that. Run once without that variable; later runs do not need numba."
        )
    say("compile", "the image code for this CPU, once")
    module = binding.parse_assembly("")
    for name, (file, arguments, _) in _FUNCTIONS.items():
        signature = numba.int64(*[numba.int64] * arguments)
        function = pkgutil.resolve_name(f"{__package__}.{file}:{name}")
        compiled = numba.cfunc(signature, error_model="numpy")(function)
        part = binding.parse_assembly(compiled.inspect_llvm())
        for symbol in (*part.functions, *part.global_variables):
            if symbol.name == compiled.native_name:
                symbol.name = name
            elif not symbol.is_declaration:
                symbol.linkage = "internal"  # This drops numba's support for errors and memory.
        module.link_in(part)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    declared = {function.name for function in module.functions if function.is_declaration}
    needed = [name for name in declared - _OF_C_LIBRARY if "llvm." not in name]
    if needed:
        raise RuntimeError(
            f"Compiled code must not allocate, raise or call Python, as by {needed}."
        )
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
