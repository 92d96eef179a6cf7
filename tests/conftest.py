import jax
import pytest


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests compile the same small programs."""
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(params=["linen", "nnx"])
def net(request):
    """Makes a network with batch norm and dropout, in each of Flax's two styles."""
    from support import LinenNet, NNXNet

    return LinenNet if request.param == "linen" else NNXNet
