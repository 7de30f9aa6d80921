"""ONNX Runtime's providers, and the targets that they stand for."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from .. import _native
from .._arrays import kind
from .._errors import InputError, UnsupportedError
from .._module import Module, compile_options
from .._session_options import SessionOptions

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

ProviderOptions: TypeAlias = Mapping[str, object]
Provider: TypeAlias = "str | tuple[str, ProviderOptions]"

# All but `tune` and CUDA's `device_id` are for ONNX Runtime's own allocators and libraries, and
# have no effect.
_PROVIDER_OPTIONS = {
    CPU: {"arena_extend_strategy", "device_id", "enable_cpu_mem_arena", "tune", "use_arena"},
    CUDA: {
        "arena_extend_strategy",
        "cudnn_conv1d_pad_to_nc1d",
        "cudnn_conv_algo_search",
        "cudnn_conv_use_max_workspace",
        "device_id",
        "do_copy_in_default_stream",
        "gpu_mem_limit",
        "prefer_nhwc",
        "tune",
    },
}


def get_all_providers() -> list[str]:
    """The providers that tenfuse has, whether or not they can run here."""
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """The providers that can run models here, best first."""
    return [CUDA, CPU] if "cuda" in _native.available_targets() else [CPU]


def get_device() -> str:
    """Return "GPU" if CUDA is usable, and otherwise "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose_target(
    providers: Sequence[Provider] | None,
    provider_options: Sequence[ProviderOptions] | None,
    session: SessionOptions,
) -> tuple[str, ProviderOptions]:
    """The target for the first provider that is usable, and that provider's options.

    As in ONNX Runtime, the CPU comes last.
    """
    listed, exact = _with_options(providers, provider_options), session.use_deterministic_compute
    if not listed:
        return "cpu" if exact else "auto", {}
    for name, options in listed:
        if name != CPU and name not in get_available_providers():
            warnings.warn(f"the provider {name!r} is not available, and is skipped", stacklevel=3)
            continue
        for key in options:
            if key not in _PROVIDER_OPTIONS[name]:
                raise UnsupportedError(f"the option '{key}' of {name} is not supported")
        target = "cpu" if name == CPU else f"cuda:{options.get('device_id', 0)}"
        if exact and not compile_options(target, 1, None).is_deterministic():
            raise UnsupportedError("use_deterministic_compute is supported only on the CPU")
        return target, options
    return "cpu", {}


def tunes(options: ProviderOptions) -> bool:
    """Whether a provider's options ask for tuning. ONNX Runtime takes such a flag as text too."""
    value = str(options.get("tune", False)).lower()
    if value not in ("0", "1", "false", "true"):
        raise InputError(f"the option 'tune' must be true or false, not {options['tune']!r}")
    return value in ("1", "true")


def _with_options(providers: object, options: object) -> list[tuple[str, ProviderOptions]]:
    """Each provider's name, and its options from either place."""
    if isinstance(providers, str):
        raise InputError(f"providers must be a list, such as [{providers!r}]")
    providers = () if providers is None else providers
    if not isinstance(providers, Sequence):
        raise InputError(f"providers must be a list, not {kind(providers)}")
    options = options or [{}] * len(providers)
    if not isinstance(options, Sequence) or len(options) != len(providers):
        raise InputError("provider_options must have one dict for each provider")
    listed: list[tuple[str, ProviderOptions]] = []
    for provider, beside in zip(providers, options, strict=True):
        match (provider, {}) if isinstance(provider, str) else provider, beside:
            case [str(name), Mapping() | None as own], Mapping() | None:
                listed.append((name, {**(own or {}), **(beside or {})}))
            case _:
                raise InputError(
                    f"a provider must be a name or a (name, dict) pair, and its options a dict, "
                    f"not {provider!r} and {beside!r}"
                )
    return listed


def in_use(module: Module, given: ProviderOptions) -> dict[str, dict[str, str]]:
    """The providers of a module, each with the options that ONNX Runtime would report for it."""
    if module._native.runs_on_host:
        return {CPU: {}}
    options = {key: str(value) for key, value in given.items()}
    return {CUDA: {**options, "device_id": module.device.removeprefix("cuda:")}, CPU: {}}
