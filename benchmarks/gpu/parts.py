"""All that the GPU check runs, in order."""

import sys

from benchmarks.gpu.runner import Part

_PYTHON = sys.executable, "-m"
_PYTEST = *_PYTHON, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
_SANITIZER = "compute-sanitizer --target-processes all --report-api-errors no --error-exitcode 1"
_DEMO = "kvkeeper.cli", "demo", "--hybrid", "--drafts", "3"
_EXACT_BOUNDS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_REST = 300
"""The parts that run together get this long, or all the time that is left."""


def _measurement(name, seconds, *arguments, **variables):
    command = *_PYTHON, f"benchmarks.gpu.{name}", *arguments
    return Part("-".join((name, *arguments)), command, seconds, variables=variables)


def _check(name, what, command, **variables):
    return Part(name, command, _REST, what, variables)


def _tests(*files):
    return [f"tests/{file}" for file in files]


def alone(rehearse):
    """These need a GPU on which nothing else runs. The first also pays for compiling."""
    interpreted = {"TRITON_INTERPRET": "1"} if rehearse else {}
    memory = *_PYTEST, "-m", "gpu", *_tests("gpu/test_delete.py", "common/test_memory.py")
    return [
        _measurement("slowdown", 130),
        _measurement("launches", 40),
        _measurement("frame_kernel", 40, **interpreted),
        _measurement("copies", 40, **interpreted),
        _measurement("steps", 60, "dense"),
        _measurement("steps", 60, "hybrid"),
        Part("memory", memory, 45, "Memory is shared, and returns after a delete"),
    ]


def together(rehearse):
    def pytest(processes, *arguments, sample):
        return *_PYTEST, *arguments, *(("-k", sample) if rehearse else ("-n", str(processes)))

    def replay(file, *flags):
        return *_PYTHON, "tests.replay", f"tests/traces/{file}", "--check", *flags

    def both_ways(name, what, command, **variables):
        return [
            _check(
                f"{name}-{way}",
                f"{what}, {way} launches",
                command,
                KVKEEPER_LAUNCHER=way,
                **variables,
            )
            for way in ("server", "worker")
        ]

    # On a GPU every server runs Triton, so the tests with a second server for it add nothing.
    traces = _tests("replay/test_replay.py::test_a_whole_trace_equals_its_recording")
    properties = _tests("kernels/test_properties.py::test_frames_and_memory_equal_the_reference")
    cases = _tests("server/test_cases.py", "kernels/test_metadata.py", "kernels/test_launchers.py")
    kernels = (
        *_tests("kernels/test_triton.py", "kernels/test_moves.py"),
        "-m",
        "not gpu" if rehearse else "gpu",
    )
    kernel_tests = pytest(0, *kernels, sample="past_32_bits")
    sanitizer = () if rehearse else _SANITIZER.split()
    short_replay = *sanitizer, *replay("h_hybrid_spec.jsonl.gz", "--steps", "14")
    race = pytest(4, *_tests("gpu/test_race.py"), sample="signal")
    return [
        *both_ways("traces", "Traces", pytest(2, *traces, sample="j_mamba")),
        *both_ways("properties", "Property tests", pytest(0, *properties, sample="no-groups")),
        *both_ways("demo", "demo --hybrid --drafts 3", (*_PYTHON, *_DEMO)),
        _check("layouts", "Layouts", replay("layouts.json")),
        _check("cases", "Worked cases and metadata", pytest(0, *cases, sample="padding_is_fresh")),
        _check("kernels", "Kernels equal the CPU's", kernel_tests),
        _check("kill", "No write from a killed process", (*_PYTEST, *_tests("gpu/test_kill.py"))),
        _check("graph", "A CUDA graph over frames", (*_PYTEST, *_tests("gpu/test_graph.py"))),
        _check("race", "No race in 100,000 steps", race, KVKEEPER_RACE_STEPS="100000"),
        _check(
            "sanitized-kernels", "Sanitizer: kernels", (*sanitizer, *kernel_tests), **_EXACT_BOUNDS
        ),
        *both_ways("sanitized", "Sanitizer: a replay", short_replay, **_EXACT_BOUNDS),
    ]
