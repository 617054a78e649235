"""The keyword options, for everything that takes them."""

import operator
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast

from . import _device, _structs
from ._cache import Cache, Path, to_bytes
from ._cluster import Cluster
from ._device_cache import DeviceCache
from ._errors import UnsupportedError
from ._library import encoded_path, instruction_sets
from ._structs import MAX_THREADS, Codebooks, Precision, Quantize, value_of


class Options(TypedDict, total=False):
    """The keywords of everything that packs weights. Those of `open` are its layers' defaults.

    A size is a number of bytes, or text such as "8G", "auto" or "unlimited".
    """

    precision: Precision
    quantize: Quantize
    codebooks: Codebooks  # how the IQ1 to IQ3 types are held in memory
    packed: Path | Literal[False] | None  # a packed file; None looks beside the model, False not
    threads: int | None  # by default torch's count for a tensor, and all usable CPUs for an array
    isa: str | None  # one of `instruction_sets()`
    device: Any  # "cpu", "cuda", "opencl", "cuda:1" or a torch.device
    device_memory: int | str | None  # a budget for each layer's experts; the CPU runs the rest
    # One budget there for all layers: the caller's cache, or the size of one that a model makes.
    device_cache: DeviceCache | int | str | None

    recompute: bool  # under torch's autograd: keep no activations of the experts for backward
    autocast: bool  # under torch's autocast: return activations in its dtype, as nn.Linear does

    # The experts' cache: one of the caller's, or one that a model makes for all its layers.
    cache: Cache | None
    memory: int | str | None
    profile: Path | None  # a file of how much each expert is used, which warms the next start
    trace: Path | None  # a file of every call's experts, for `moekit report`

    cluster: Cluster | None  # the ranks over which the routed experts are spread

    # Lossy routing that favours the experts in memory, or the ids in `resident`.
    resident_bonus: float
    skip_below: float
    protect: int  # how many of a token's best experts are never changed; 3 by default
    exact_tail: int  # how many of a call's last tokens are never changed
    resident: Any


CacheKey = tuple[int | str | None, Path | None, Path | None]
NAMES = tuple(Options.__annotations__)


def cache_key(options: Options) -> CacheKey | None:
    """The settings of the new cache that the options ask for, or None if they ask for none."""
    key = options.get("memory"), options.get("profile"), options.get("trace")
    if key == (None, None, None):
        return None
    if options.get("cache") is not None:
        raise TypeError("memory, profile and trace are the cache's own: give them to Cache()")
    to_bytes(key[0])
    return key


def new_cache(key: CacheKey, reserve: int = 0) -> Cache:
    return Cache(key[0], profile=key[1], trace=key[2], reserve=reserve)


def without_trace(options: Options) -> Options:
    """For an unpickled copy, whose trace would replace the original's. Profiles add up instead."""
    return cast(Options, {name: value for name, value in options.items() if name != "trace"})


def to_rule(options: Options) -> _structs.ResidentRule:
    rule = _structs.ResidentRule(
        bonus=options.get("resident_bonus", 0),
        skip_below=options.get("skip_below", 0),
        protect=options.get("protect", 3),
        exact_tail=options.get("exact_tail", 0),
    )
    if not (rule.bonus >= 0 and 0 <= rule.skip_below <= 1):
        raise ValueError("resident_bonus must be 0 or more, and skip_below from 0 to 1")
    if min(rule.protect, rule.exact_tail) < 0:
        raise ValueError("protect and exact_tail must be 0 or more")
    return rule


def _packed_name(packed: Path | Literal[False] | None) -> bytes | None:
    if packed is None:
        return None
    return b"" if packed is False else encoded_path(packed)


def device_of(options: Options) -> Any:
    """A DeviceCache implies its device."""
    cache = options.get("device_cache")
    return options.get("device", cache.device if isinstance(cache, DeviceCache) else "cpu")


def device_cache_key(options: Options) -> tuple[str, int] | None:
    """The device and size of the new cache that the options ask for, or None."""
    size = options.get("device_cache")
    if size is None or isinstance(size, DeviceCache):
        return None
    if (device := _device.parse(device_of(options))) is None:
        raise ValueError("a size for device_cache needs a device too")
    return "{}:{}".format(*device), to_bytes(size)


def to_struct(
    options: Options, cache: Cache | None = None, device_cache: Any = None
) -> _structs.Options:
    """Checks every option's name and value, and converts those that C takes."""
    for name in options:
        if name not in NAMES:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(NAMES)}")
    if not isinstance(options.get("cache"), Cache | None):
        raise TypeError("cache must be a moekit.Cache")
    if not isinstance(cluster := options.get("cluster"), Cluster | None):
        raise TypeError("cluster must be a moekit.Cluster")
    cache_key(options)
    device_cache_key(options)
    to_rule(options)
    threads, isa = options.get("threads"), options.get("isa")
    if threads is not None and not 1 <= operator.index(threads) <= MAX_THREADS:
        raise ValueError(f"threads must be None or from 1 to {MAX_THREADS}, not {threads}")
    if isa is not None and isa not in instruction_sets():
        known = ", ".join(map(repr, instruction_sets()))
        raise UnsupportedError(f"isa must be one of {known} on this machine, not {isa!r}")
    device_memory = to_bytes(options.get("device_memory"))
    if options.get("device_memory") is not None and not device_memory:
        raise ValueError("device_memory has no automatic size")
    return _structs.Options(
        precision=value_of(Precision, options.get("precision", "fast"), "precision"),
        quantize=value_of(Quantize, options.get("quantize"), "quantize"),
        threads=threads or 0,
        isa=isa and isa.encode(),
        cache=cache and cache._shared.handle,
        device=_device.handle_of(device_of(options)),
        device_cache=device_cache and device_cache._handle,
        device_memory=device_memory,
        cluster=cluster and cluster._handle,
        codebooks=value_of(Codebooks, options.get("codebooks", "auto"), "codebooks"),
        packed=_packed_name(options.get("packed")),
    )


def split(keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Separates moekit's options from a host's own keywords, and checks them."""
    options = cast(Options, {name: keywords[name] for name in NAMES if name in keywords})
    to_struct(options)
    return options, {name: value for name, value in keywords.items() if name not in NAMES}
