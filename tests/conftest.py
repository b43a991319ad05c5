import gc
import inspect
import os
import re
import signal

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

# Known answers hold for a CPU. Four devices let sharding be tested on any machine.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000, 20, 20)  # as in the command

# XLA's older code generator compiles in half the time. The other core has a worker of its own.
QUICK_COMPILER = (
    "--xla_cpu_use_fusion_emitters=false"
    if jax.__version_info__ < (0, 11)
    else "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
# By the start of a test's id.
MARKS = {
    "known_answer": (
        "core/", "kernels/", "algorithms/test_reference_update",
        "algorithms/test_pqn.py::test_an_update", "algorithms/test_sac.py::test_an_update",
        "algorithms/test_reppo.py::test_an_update",
    ),
    "slow": (
        "environments/test_jaxmarl", "environments/test_physics", "environments/test_suites",
        "environments/test_vector_envs", "environments/test_pettingzoo",
        "kernels/test_compiled_training.py::test_real_physics",
        "runner/test_processes", "runs/test_trackers", "viz/", "manual/",
    ),
}  # fmt: skip
MOST_CACHED_BYTES = 2**30


def pytest_addoption(parser):
    parser.addoption("--as-users", action="store_true", help="Compile with XLA's own settings.")


def pytest_configure(config):
    if not config.option.as_users:
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)
        jax.config.update("jax_disable_most_optimizations", True)
    is_worker = hasattr(config, "workerinput")
    if not is_worker and (folder := lasting_cache(config)):
        entries = list(folder.iterdir())
        if sum(entry.stat().st_size for entry in entries) > MOST_CACHED_BYTES:
            for entry in entries:
                entry.unlink()


def lasting_cache(config):
    """Compiled programs are kept for the next `pytest`. `--cache-clear` removes them."""
    return config.cache.mkdir("compiled") if hasattr(config, "cache") else None


def is_quick_enough(name):
    """Whether users' compiler settings have no bearing on the test with this id.

    No user runs an accelerator's code on a CPU, and constants are folded before LLVM sees them.
    """
    return bool(re.search(r"\btpu\b|test_an_accelerators_training|test_constants_fold", name))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        for mark, starts in MARKS.items():
            if name.startswith(starts) and not (mark == "known_answer" and is_quick_enough(name)):
                item.add_marker(mark)
        if item.get_closest_marker("optimised") and not item.get_closest_marker("known_answer"):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_folders(pytestconfig, tmp_path_factory, worker_id):
    """The tests and their commands share one compilation cache, and leave the user's alone."""
    base = tmp_path_factory.getbasetemp()
    common = base if worker_id == "master" else base.parent
    cache = str(lasting_cache(pytestconfig) or common / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    os.environ["XDG_CACHE_HOME"] = str(common / "home")
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PUREJAXPPO_RUNS"] = str(tmp_path_factory.mktemp("runs"))
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.reset_cache()  # it may have been found absent while tests were collected


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Most tests spend their time compiling, so only those that ask for it get optimised code."""
    is_usually_quick = not request.config.option.as_users
    is_quick = is_usually_quick and "optimised" not in request.keywords
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))
    yield
    jax.config.update("jax_disable_most_optimizations", is_usually_quick)  # for wider fixtures


@pytest.fixture(scope="module", autouse=True)
def freed_programs():
    """Each compiled program holds hundreds of memory mappings, and Linux allows 65,530."""
    yield
    gc.collect()
    gc.freeze()  # or each collection would walk all imports and caches again, for seconds


@pytest.fixture(scope="module", autouse=True)
def shared_programs(freed_programs):
    from shared_programs import SharedPrograms  # the package, only once JAX is configured

    shared = SharedPrograms()
    with pytest.MonkeyPatch.context() as patch:
        shared.install(patch)
        yield shared
    shared.clear()


@pytest.fixture
def own_programs(shared_programs):
    """For a test whose runs must each build and trace their programs anew."""
    with pytest.MonkeyPatch.context() as patch:
        shared_programs.uninstall(patch)
        yield


@pytest.fixture(autouse=True)
def own_programs_if_needed(request):
    """A shared program would hide a compilation from the count, and might ignore a patch."""
    arguments = inspect.signature(request.function).parameters
    if "compilations" in arguments or "monkeypatch" in arguments:
        request.getfixturevalue("own_programs")


@pytest.fixture(scope="session", autouse=True)
def four_cores():
    """The same programs on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("purejaxppo.runner.devices.count_cores", lambda: 4)
        yield


@pytest.fixture
def single_steps(monkeypatch):
    """Chunks of one iteration, so that a run can be stopped after any."""
    monkeypatch.setattr("purejaxppo.runner.batch._CHUNK_SECONDS", 0)


@pytest.fixture
def ctrl_c_is_heeded():
    """A shell starts its background jobs with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
