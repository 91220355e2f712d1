"""PyTorch on allfold: run it under torchrun with libnccl.so.2 preloaded.

Trains a transformer in bf16 with DDP and both FSDPs, and compares each loss with that of one
process that has the whole batch. Then tries subgroups and the uneven collectives.
"""

# mypy: disable-error-code="import-not-found,misc"

import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

VOCABULARY, WIDTH, LAYERS, LENGTH, BATCH, STEPS = 16384, 768, 12, 128, 8, 20
GPU = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, GPU, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def train(wrap: Callable[[Transformer], nn.Module], rank: int, size: int) -> Tensor:
    """Gives each step's loss on this rank's share of the batch."""
    torch.manual_seed(1)
    with GPU:
        plain = Transformer().bfloat16()
    assert sum(parameter.numel() for parameter in plain.parameters()) > 100e6
    model = wrap(plain)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    losses = []
    for _ in range(STEPS):
        # Runs of consecutive tokens: each rank sees only some of what there is to learn.
        tokens = ((torch.randint(2048, (BATCH, 1)) + torch.arange(LENGTH + 1)) % 2048).chunk(size)[rank].to(GPU)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def shard(model: Transformer) -> nn.Module:
    for layer in model.layers:
        fully_shard(layer)
    return fully_shard(model)


def compare_training(rank: int, size: int) -> None:
    alone = train(lambda model: model, 0, 1)
    assert alone[-1] < 0.8 * alone[0], alone
    policy = ModuleWrapPolicy([nn.TransformerEncoderLayer])
    wrappers: dict[str, Callable[[Transformer], nn.Module]] = {
        "DDP": nn.parallel.DistributedDataParallel,
        "FSDP": lambda model: FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=GPU),
        "FSDP2": shard,
    }
    for name, wrap in wrappers.items():
        losses = train(wrap, rank, size)
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        gap = ((losses - alone).abs() / alone).max()
        if rank == 0:
            print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, at most {gap:.2%} from one process's")
        assert gap < 0.01, (name, losses, alone)


def uneven_calls(rank: int, size: int) -> None:
    def filled(count: int, value: int) -> Tensor:
        return torch.full((count,), value, device=GPU)

    def length(source: int, target: int) -> int:
        return 100_001 * source + 7 * target

    sent = [filled(length(rank, peer), 10 * rank + peer) for peer in range(size)]
    expected = [filled(length(peer, rank), 10 * peer + rank) for peer in range(size)]
    got = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(got, torch.cat(sent), [len(part) for part in expected], [len(part) for part in sent])
    assert got.equal(torch.cat(expected))

    gathered = [filled(peer + 1, -1) for peer in range(size)]
    dist.all_gather(gathered, filled(rank + 1, rank))
    assert all(part.equal(filled(peer + 1, peer)) for peer, part in enumerate(gathered))

    for members in ([0], [size - 1], [0, size - 1]):
        group = dist.new_group(members)
        if rank in members:
            total = filled(1000, rank + 1)
            dist.all_reduce(total, group=group)
            assert total.equal(filled(1000, sum(members) + len(members)))
    dist.barrier()


def main() -> None:
    torch.cuda.set_device(GPU)
    dist.init_process_group("nccl", device_id=GPU)
    libraries = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnccl" in line}
    assert any("allfold" in library for library in libraries), libraries
    uneven_calls(dist.get_rank(), dist.get_world_size())
    compare_training(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
