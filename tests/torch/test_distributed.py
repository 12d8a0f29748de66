"""Two processes over gloo on loopback. Run as a script, this file is one of them."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.torch.support import compiled, trained


class Chain(nn.Sequential):
    def forward(self, x):  # Dynamo starts only in code that is not PyTorch's own
        return x + super().forward(x)


def block():
    return Chain(nn.LayerNorm(16), nn.Linear(16, 8192), nn.GELU(), nn.Linear(8192, 16))


def with_ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)  # several buckets, so several graphs


def with_fsdp(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def with_tensor_parallelism(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for part in model:
        parallelize_module(part, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    return model


def losses(runner, batches):
    optimizer, found = torch.optim.SGD(runner.parameters(), 0.001, foreach=False), []
    for x in batches:
        loss = (runner(x) - x.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def collectives_keep_their_order(rank):
    from torch.distributed._functional_collectives import all_reduce

    def function(x, y):
        first, second = all_reduce(x.sin(), "sum", dist.group.WORLD), all_reduce(y.cos(), "max", dist.group.WORLD)
        return (second * 2, first + 1) if rank else (first + 1, second * 2)  # the ranks need them in opposite orders

    x, y = torch.randn(2, 64) + rank
    ours, explanation = compiled(function, fullgraph=True)
    torch.testing.assert_close(ours(x, y), function(x, y))
    assert sum("all_reduce" in op for op, _ in explanation.fallbacks) == 2


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    for parallel in (with_ddp, with_fsdp, with_tensor_parallelism):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = trained(Chain(block(), block(), block()))
        torch.manual_seed(0 if parallel is with_tensor_parallelism else rank)
        batches = [torch.randn(8, 16)] * 6
        want = losses(parallel(copy.deepcopy(model), mesh), batches)
        ours, explanation = compiled(parallel(model, mesh))
        torch.testing.assert_close(losses(ours, batches), want, rtol=1e-5, atol=0)
        assert want[-1] < want[0]
        assert any("layer_norm_backward" in kernel.ops for kernel in explanation.kernels), explanation
        assert not any("graph" in op or "until" in reason for op, reason in explanation.fallbacks), explanation
        print(parallel.__name__, "matches eager")
    collectives_keep_their_order(rank)
    dist.barrier()  # neither rank closes its sockets while the other is in a collective
    dist.destroy_process_group()


@pytest.mark.sampled(0)
def test_ddp_fsdp_and_dtensor_match_eager(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    logs = [tmp_path / f"rank{rank}.log" for rank in range(2)]
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in range(2)]
    with logs[0].open("w") as first, logs[1].open("w") as second:
        pairs = zip(commands, (first, second), strict=True)
        ranks = [subprocess.Popen(command, env=environment, stdout=log, stderr=log) for command, log in pairs]
    try:
        codes = [rank.wait(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(texts)
    assert all(text.count("matches eager") == 3 and "ran in PyTorch instead" not in text for text in texts), texts


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
    # PyTorch's caches still hold the process group, so gloo's threads outlive it. One that releases a collective's
    # tensors needs the GIL, and asking for that while Python finalizes aborts the process. So Python does not finalize.
    sys.stdout.flush()
    os._exit(0)
