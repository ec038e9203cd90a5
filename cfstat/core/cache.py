"""A cache of results that can be computed again, and so are left out when their owner is sent to a worker."""

from collections.abc import Callable, Hashable
from typing import Any


class TransientCache(dict[Hashable, Any]):
    """A dict that is pickled, and deep-copied, as an empty one."""

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return the result stored under `key`, which must name all that it depends on, or else call `compute`."""
        if key not in self:
            self[key] = compute()
        return self[key]

    def __reduce__(self) -> tuple[type[TransientCache], tuple[()]]:
        return TransientCache, ()
