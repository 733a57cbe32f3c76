"""The `isa` fixture reruns a test on every build of the kernels, and `cpu` is the backend on that build.

    best, plain   the installed libraries
    avx2, avx512  the installed ones, where they are not already the best
    lanes16       AVX-512's vector width and tile shapes, through generic vectors
    lanes16_dots  the same with scalar models of the BF16 and VNNI instructions
    neon, neon_dot, neon_bf16
                  cross-compiled, under qemu, each on a processor with no later instructions
    asan          the best instruction set, under AddressSanitizer and UndefinedBehaviorSanitizer

Those not installed are compiled on first use, and kept in pytest's cache. Under qemu and the sanitizers a test runs as
usual, while each native call goes to runner.cpp with copies of the tensors that it points into.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import heapq
import os
import platform
import shutil
import struct
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import hal
from hal_backends.cpu import _attention, _dense, _indexer, _latent, _moe, _native, _recurrent

SOURCE = Path(__file__).parents[1]
CROSS_COMPILER = "aarch64-linux-gnu-g++"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
ARM_PROCESSORS = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_bf16": "max,sve=off,pauth=off"}
# What CI leaves to `make test-extended` differs little from a build that it does run.
EXTENDED_BUILDS = {"lanes16", "neon_dot"}
SANITIZERS = "-fsanitize=address,bounds,shift,integer-divide-by-zero,signed-integer-overflow -fno-sanitize-recover=all"


class Runner:
    """A child process that makes the native calls."""

    def __init__(self, command):
        self.command = command
        self.storages = weakref.WeakValueDictionary()
        self.lock = threading.Lock()
        self.process = None

    def watch(self, monkeypatch):
        """Learn of each storage whose address a kernel takes."""

        def data_ptr(tensor, original=torch.Tensor.data_ptr):
            storage = tensor.untyped_storage()
            with self.lock:
                self.storages[storage.data_ptr()] = storage
            return original(tensor)

        monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)

    def bind(self, name, plan_type, count):
        return functools.partial(self.call, name)

    def call(self, name, plan, *arguments):
        plan_words = ctypes.sizeof(plan) // 8
        packed = bytes(plan) + struct.pack(f"{len(arguments)}q", *arguments)
        addresses = [word for (word,) in struct.iter_unpack("Q", packed) if word > 0xFFFF]
        with self.lock:
            spans = [(storage.data_ptr(), storage.nbytes()) for storage in self.storages.values()]
            spans = [(start, size) for start, size in set(spans) if any(0 <= at - start < size for at in addresses)]
            request = [struct.pack("64s3Q", name.encode(), plan_words, len(arguments), len(spans)), packed]
            request += [struct.pack("2Q", *span) + ctypes.string_at(*span) for span in spans]
            reply = self.exchange(b"".join(request), 8 + sum(size for _, size in spans))
            offset = 8
            for start, size in spans:
                ctypes.memmove(start, reply[offset : offset + size], size)
                offset += size
        return struct.unpack_from("q", reply)[0]

    def exchange(self, request, reply_size):
        if self.process is None:
            self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
            environment = os.environ | {"OMP_WAIT_POLICY": "passive", "ASAN_OPTIONS": "detect_leaks=0"}
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, stderr=self.errors, env=environment)
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        reply = self.process.stdout.read(reply_size)
        if len(reply) < reply_size:
            raise AssertionError(f"the kernel crashed:\n{self.stop()}")
        return reply

    def stop(self):
        """End the process, and return what it printed."""
        process, self.process = self.process, None
        if process is None:
            return ""
        process.communicate()
        with self.errors:
            self.errors.seek(0)
            return self.errors.read().decode()[:4000]


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not installed: {', '.join(missing)}")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def compile_library(folder, isa, compiler, flags, *settings):
    require("cmake", compiler)
    settings = [f"-DHAL_ISAS={isa}", f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={flags}", *settings]
    with FileLock(folder / "lock"):
        run("cmake", "-S", SOURCE, "-B", folder, *settings)
        run("cmake", "--build", folder, "--parallel", os.cpu_count())
    return folder / f"libhal_{isa}.so"


def start_runner(library, compiler, flags, prefix=()):
    program = library.with_name(f"runner-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}")
    run(compiler, "-std=c++17", *flags.split(), Path(__file__).with_name("runner.cpp"), "-o", program, "-ldl")
    return Runner([*prefix, program, library])


@pytest.fixture(scope="session")
def builds(request, tmp_path_factory):
    """Gives a build by name: the path of a library, or a Runner."""
    runners = []

    @functools.cache
    def build(name):
        cache = getattr(request.config, "cache", None)
        folder = cache.mkdir(f"hal-cpu-{name}") if cache else tmp_path_factory.mktemp(name)
        best = _native.runnable_isas()[0]
        if name.startswith("lanes16"):
            flags = "-DHAL_LANES=16 -DHAL_COUNT_TASKS" + (" -mavx2 -mfma" if best.startswith("avx") else "")
            flags += " -DHAL_MODEL_DOTS" if name == "lanes16_dots" else ""
            return compile_library(folder, "plain", "c++", flags, "-DHAL_OPTIMIZE=-Og")
        if name == "asan":
            library = compile_library(folder, best, "c++", SANITIZERS, "-DHAL_OPTIMIZE=-Og")
            runners.append(start_runner(library, "c++", SANITIZERS))
        else:
            require(QEMU[0])
            cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
            library = compile_library(folder, name, CROSS_COMPILER, "", *cross)
            runners.append(start_runner(library, CROSS_COMPILER, "", [*QEMU, ARM_PROCESSORS[name]]))
        return runners[-1]

    yield build
    for runner in runners:
        runner.stop()


def build_names():
    try:
        installed = _native.runnable_isas()
    except _native.LibraryMissing:
        return ["best"]
    compiled = ["lanes16", "lanes16_dots", "asan", *(ARM_PROCESSORS if platform.machine() == "x86_64" else [])]
    marks = {name: pytest.mark.extended if name in EXTENDED_BUILDS else pytest.mark.slow for name in compiled}
    return ["best", *installed[1:], *(pytest.param(name, marks=mark) for name, mark in marks.items())]


@pytest.fixture(params=build_names())
def isa(request, builds, monkeypatch):
    name = request.param
    if name == "best":
        return name
    build = _native.path_of(name) if name in _native.runnable_isas() else builds(name)
    if isinstance(build, Runner):
        build.watch(monkeypatch)
        bind = build.bind
    else:
        bind = _native.load(build)
    # Tests look at the library's name to learn how it rounds.
    instructions = _native.runnable_isas()[0] if name == "asan" else name
    monkeypatch.setattr(_native, "library", lambda: _native.Library(instructions, bind))
    return name


@pytest.fixture
def cpu(isa):
    return hal.get_backend("cpu", strict=True)


@dataclasses.dataclass
class Sharing:
    """How one call shared its work out. Each phase lists its tasks' work, and a shared one ends in a barrier."""

    threads: int
    shared: list
    alone: list

    @property
    def barriers(self):
        return len(self.shared)

    @property
    def efficiency(self):
        """The share of the threads' time that goes on work, if each task goes to the first thread to come free."""
        elapsed = sum(map(sum, self.alone))
        for phase in self.shared:
            busy = [0] * self.threads
            for work in phase:
                heapq.heapreplace(busy, busy[0] + work)
            elapsed += max(busy)
        return sum(map(sum, self.shared + self.alone)) / (self.threads * elapsed)


@pytest.fixture
def count_tasks(builds, monkeypatch):
    """Puts `cpu` on a build that logs its tasks. `count_tasks(threads, call)` gives the call's Sharing."""
    path = builds("lanes16_dots")
    monkeypatch.setattr(_native, "library", lambda *_: _native.Library("lanes16_dots", _native.load(path)))
    library = ctypes.CDLL(str(path))
    library.hal_stop_task_log.restype = ctypes.POINTER(ctypes.c_int64)

    def count(threads, call):
        size = ctypes.c_int64()
        with monkeypatch.context() as patch:
            for module in (_attention, _recurrent, _dense, _indexer, _latent, _moe):
                patch.setattr(module, "get_num_threads", lambda: threads)
            library.hal_start_task_log()
            try:
                call()
            finally:
                entries = library.hal_stop_task_log(ctypes.byref(size))[: size.value]
        phases = collections.defaultdict(list)
        for phase, work in zip(entries[::2], entries[1::2], strict=True):
            phases[phase].append(work)
        shared, alone = ([tasks for phase, tasks in phases.items() if sign * phase > 0] for sign in (1, -1))
        return Sharing(threads, shared, alone)

    return count


@pytest.fixture(scope="session")
def reference():
    return hal.get_backend("reference")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
