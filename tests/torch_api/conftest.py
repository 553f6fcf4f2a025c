import pytest
import torch.distributed as dist

# Torch 2.6 can hang when it frees a group just after a collective: it holds the interpreter's lock and waits for a
# thread of Gloo's, which needs that lock to let go of its tensors. So the groups live until the process ends.
USED_GROUPS = []


@pytest.fixture
def lone_rank():
    """A process group of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    USED_GROUPS.append(dist.group.WORLD)
    yield
    dist.destroy_process_group()
