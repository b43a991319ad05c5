"""Users' own Flax modules. Flax has two interfaces, and an NNX module is wrapped as a Linen one."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.errors
import flax.linen as nn
import jax

from purejaxppo.config import PyTree, UsageError, check_options, resolve

_OTHER_LIBRARIES = {"equinox": "Equinox", "haiku": "Haiku", "keras": "Keras", "torch": "PyTorch"}


class NnxModule(nn.Module):
    """A Linen module that runs an NNX module, and stores its parameters under the name `nnx`."""

    build: Callable[..., Any]  # `build(rngs=...)` makes the NNX module
    label: str  # its name in messages

    @nn.compact
    def __call__(self, *inputs: PyTree) -> Any:
        from flax import nnx

        def parameters(key: jax.Array) -> PyTree:
            """New parameters for the module. Dropout and BatchNorm are refused."""
            module = self.build(rngs=nnx.Rngs(key))
            for _, layer in nnx.iter_graph(module):
                is_random = isinstance(layer, nnx.Dropout) and not layer.deterministic
                reads_batch = isinstance(layer, nnx.BatchNorm) and not layer.use_running_average
                if is_random or reads_batch:
                    raise _impure_network_error(type(layer).__name__)
            return nnx.to_pure_dict(nnx.state(module, nnx.Param))

        # A new module is built, and its parameters are replaced by the stored ones. Nothing reads
        # its initial values, so the compiler drops the work of making them.
        graph, learned, *rest = nnx.split(self.build(rngs=nnx.Rngs(0)), nnx.Param, ...)
        nnx.replace_by_pure_dict(learned, self.param("nnx", parameters))
        module = nnx.merge(graph, learned, *rest)
        return module(*inputs)


def as_linen(source: Any, options: Mapping[str, Any], setting: str) -> nn.Module:
    """Turn the value of a setting such as `network` into a Linen module.

    Args:
        source: A Linen or NNX module, a class or function that makes one, or text that names those.
        options: The arguments of that class or function.
        setting: The setting's name, for messages.
    """
    source = resolve(source)
    if is_flax_module(source):
        if options:
            raise UsageError(f"{setting}_options need a class, but {setting} is already built.")
        if isinstance(source, nn.Module):
            return source
        from flax import nnx

        return NnxModule(lambda rngs: nnx.clone(source), type(source).__name__)

    _refuse_other_libraries(source, setting)
    # An NNX class hides its signature behind its metaclass.
    factory = partial(source.__init__, None) if is_nnx_class(source) else source
    if callable(source) and "rngs" in inspect.signature(factory).parameters:
        check_options(factory, {**options, "rngs": None}, setting)
        return NnxModule(partial(source, **options), getattr(source, "__name__", "NNX module"))
    if callable(source):
        check_options(factory, options, setting)
        source = source(**options)
    if not is_flax_module(source):
        _refuse_other_libraries(source, setting)
        raise UsageError(f"{setting} must give a Flax module, not {type(source).__name__}.")
    return as_linen(source, {}, setting)


def apply_custom(module: nn.Module, *inputs: PyTree, name: str) -> Any:
    """Call a copy of `module`, with parameters of its own, inside the current module."""
    copy = module.copy(name=name)
    try:
        result = copy(*inputs)
    except flax.errors.InvalidRngError as error:
        raise _impure_network_error("random numbers") from error
    for collection in copy.variables:
        if collection != "params":  # such as the `batch_stats` of BatchNorm
            raise _impure_network_error(collection)
    return result


def as_features(result: Any, batch: int, setting: str) -> jax.Array:
    """Check what the user's module in `setting` returned, and flatten it to float32 [batch, n]."""
    if not isinstance(result, jax.Array) or result.ndim < 2 or len(result) != batch:
        raise UsageError(
            f"{setting} must return features of shape ({batch}, n) for a batch of {batch} "
            f"observations, but returned {getattr(result, 'shape', type(result).__name__)}."
        )
    return result.reshape(batch, -1).astype("float32")


def is_flax_module(source: Any) -> bool:
    """Whether `source` is a module that is already built, of Linen or of NNX."""
    return isinstance(source, nn.Module) or is_nnx_class(type(source))


def is_nnx_class(source: Any) -> bool:
    """Whether `source` is a class that derives from `nnx.Module`.

    NNX isn't imported to find out. It can fail to import on a new jax, where Linen still works.
    """
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(source, type) and issubclass(source, nnx.Module)


def _refuse_other_libraries(source: Any, setting: str) -> None:
    kind = source if isinstance(source, type) else type(source)
    for base in kind.__mro__:
        library = base.__module__.partition(".")[0]
        if library in _OTHER_LIBRARIES:
            raise UsageError(
                f"{setting} is a module of {_OTHER_LIBRARIES[library]}, but it must be one of "
                "Flax: a flax.linen.Module or a flax.nnx.Module, as an instance or as its class."
            )


def _impure_network_error(cause: str) -> UsageError:
    return UsageError(
        f"The network uses {cause}. Acting and learning must agree, so a "
        "network must depend on its parameters and one observation alone: "
        "use LayerNorm for BatchNorm, and no dropout."
    )
