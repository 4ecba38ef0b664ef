"""Where this process stands among several."""

import os

from torch import distributed as dist


def is_one_of_several() -> bool:
    """Under torchrun, or in a process group that the user has set up."""
    if not dist.is_available():
        return False
    return dist.is_torchelastic_launched() or (dist.is_initialized() and dist.get_world_size() > 1)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))
