"""Sends the user's plugins to workers by value, so that these need neither the file nor the notebook."""

import functools
import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pgmech.errors import PluginError
from pgmech.plugins.loading import beside, blamed
from pgmech.plugins.registry import Plugin, received, users_plugins
from pgmech.text import first_line

# Each plugin pickled, or why it can't be. That matters only to a task that asks for it.
Parcel = dict[tuple[str, str], bytes | str]

_Cached = type(functools.cache(len))


def _pickled(plugin: Plugin) -> bytes:
    import cloudpickle

    reach = plugin.reach()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            """Cached functions pickle by name, and cached properties hold a lock."""
            if isinstance(value, _Cached) and value.__module__ in reach.modules:
                return functools.cache, (value.__wrapped__,)
            if isinstance(value, functools.cached_property):
                return functools.cached_property, (value.func,), {"attrname": value.attrname}
            return super().reducer_override(value)

    buffer, imported = io.BytesIO(), (reach.modules & sys.modules.keys()) - {"__main__", "builtins"}
    with ExitStack() as undo:
        for name in imported - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        Pickler(buffer).dump(
            Plugin(plugin.kind, plugin.name, plugin.code, plugin.digests(), plugin.neighbours)
        )
    return buffer.getvalue()


def pack() -> Parcel:
    parcel: Parcel = {}
    for plugin in users_plugins():
        try:
            with beside(plugin.neighbours):
                parcel[plugin.kind, plugin.name] = _pickled(plugin)
        except Exception as error:  # Any object of the user's may object.
            parcel[plugin.kind, plugin.name] = first_line(error)
    return parcel


@functools.lru_cache(maxsize=16)
def _unpickled(who: str, content: bytes | str) -> Plugin:
    if isinstance(content, str):
        raise PluginError(
            f"{who} can't be sent to workers: {content}. Use --jobs 1, or make that object later."
        )
    with blamed(f"In a worker, {who.lower()}", "__main__"):
        plugin: Plugin = pickle.loads(content)
    return plugin


@contextmanager
def unpacked(parcel: Parcel) -> Iterator[None]:
    """Use the parcel's plugins in this thread. A cluster's worker may serve others meanwhile."""
    token = received.set(
        {key: functools.partial(_unpickled, f"The {' '.join(key)}", one) for key, one in parcel.items()}
    )
    try:
        yield
    finally:
        received.reset(token)
