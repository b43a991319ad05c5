import os

import jax
import pytest

# Known answers hold for a CPU. Four devices let sharding be tested on any machine.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Commands that the tests start must leave the user's own cache alone."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))
    os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests spend their time compiling, so only those that ask for it get optimised code."""
    jax.config.update("jax_disable_most_optimizations", "optimised" not in request.keywords)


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
