import gc
import os
import signal

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

# Known answers hold for a CPU. Four devices let sharding be tested on any machine.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)
# XLA's older code generator compiles in half the time. The other core has a worker of its own.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
else:
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
        "--xla_cpu_parallel_codegen_split_count=1",
    )
gc.set_threshold(100_000, 20, 20)  # as in the command


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory, worker_id):
    """The tests and their commands share one compilation cache, and leave the user's alone."""
    base = tmp_path_factory.getbasetemp()
    cache = str((base if worker_id == "master" else base.parent) / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    os.environ["XDG_CACHE_HOME"] = f"{cache}-native"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PUREJAXPPO_RUNS"] = str(tmp_path_factory.mktemp("runs"))
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.reset_cache()  # it may have been found absent while tests were collected


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Most tests spend their time compiling, so only those that ask for it get optimised code."""
    is_quick = "optimised" not in request.keywords
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))
    yield
    jax.config.update("jax_disable_most_optimizations", True)  # for fixtures of wider scope


@pytest.fixture(scope="module", autouse=True)
def freed_programs():
    """Each compiled program holds hundreds of memory mappings, and Linux allows 65,530."""
    yield
    gc.collect()
    gc.freeze()  # or each collection would walk all imports and caches again, for seconds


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
