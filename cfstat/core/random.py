"""Random streams that depend only on a seed and a purpose, so that results do not depend on execution order."""

import numpy as np

from cfstat.core.errors import require_count


def create_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a generator for `seed` whose stream is independent of those for any other `purpose` keys."""
    require_count("seed", seed, minimum=0)
    keys = [int.from_bytes(key.encode()) if isinstance(key, str) else int(key) for key in purpose]
    return np.random.default_rng([int(seed), *keys])
