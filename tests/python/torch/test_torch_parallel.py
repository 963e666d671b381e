"""Tensor- and data-parallel layers, in two processes on gloo. This file is also the program that starts them."""

import copy
import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

from spmul.torch import ColumnParallelLinear, RowParallelLinear, SparseLinear
from torch_support import assert_same, held_bytes, pruned_linear, pruned_mlp, whole_numbers


def output_and_gradient(model, features):
    x = whole_numbers(2, 3, features).requires_grad_()
    y = model(x)
    (y * whole_numbers(*y.shape, seed=1)).sum().backward()
    return y, x.grad


def check_single_layers():
    # Even shares, a short last group, and a process with nothing to do.
    for sizes in ((16, 8), (22, 13), (3, 2)):
        for trainable in (False, True):
            whole = SparseLinear.from_dense(pruned_linear(*sizes), trainable=trainable)
            column, row = ColumnParallelLinear(whole), RowParallelLinear(whole)
            expected = output_and_gradient(whole, sizes[0])
            for parallel in (column, row):
                assert_same(output_and_gradient(parallel, sizes[0]), expected)
                assert parallel.features.start % 4 == 0
            assert_same((column.shard.bias.grad, row.bias.grad), (whole.bias.grad[column.features], whole.bias.grad))
            if trainable:
                assert_same(column.shard.weight.grad, whole.weight.grad[column.features])
                assert_same(row.shard.weight.grad, whole.weight.grad[:, row.features])


def check_a_pair_with_one_exchange():
    dense = pruned_mlp()
    first = ColumnParallelLinear(SparseLinear.from_dense(dense[0]), gather_output=False)
    second = RowParallelLinear(SparseLinear.from_dense(dense[2]), input_is_parallel=True)
    assert_same(output_and_gradient(nn.Sequential(first, nn.ReLU(), second), 16), output_and_gradient(dense, 16))


def check_memory_and_8_bits():
    torch.manual_seed(0)
    whole, x = SparseLinear(256, 256, bias=False), whole_numbers(3, 256)
    assert held_bytes(ColumnParallelLinear(whole)) == held_bytes(RowParallelLinear(whole)) == held_bytes(whole) // 2
    narrow = SparseLinear.from_dense(whole, quantize=torch.int8)
    assert_same(ColumnParallelLinear(narrow)(x), narrow(x))
    torch.testing.assert_close(RowParallelLinear(narrow)(x), narrow(x))


def check_4_bits():
    x = whole_numbers(3, 126)
    for group_size in (32, None):
        whole = SparseLinear(126, 22, bits=4, group_size=group_size)
        column, row = ColumnParallelLinear(whole), RowParallelLinear(whole)
        assert_same(column.shard.to_dense(), whole.to_dense()[column.features])
        assert_same(row.shard.to_dense(), whole.to_dense()[:, row.features])
        torch.testing.assert_close((column(x), row(x)), (whole(x), whole(x)))
    with pytest.raises(ValueError, match="would split a group of 128"):
        RowParallelLinear(SparseLinear(128, 8, bits=4))


def check_broadcasts(rank):
    """Each process starts with a layer of its own, and must end with the first one's."""
    for kind in ({}, {"trainable": True}, {"quantize": torch.int8}, {"bits": 4}):
        first = SparseLinear.from_dense(pruned_linear(22, 13), **kind)
        wrapped, by_state, by_weight = (
            SparseLinear.from_dense(pruned_linear(22, 13, seed=rank, method="tile" if rank else "strip"), **kind)
            for _ in range(3)
        )
        replica = nn.parallel.DistributedDataParallel(wrapped)
        assert_same(output_and_gradient(replica, 22), output_and_gradient(first, 22))
        for tensor in by_state.state_dict().values():
            distributed.broadcast(tensor, 0)
        assert_same(by_state.to_dense(), first.to_dense())
        if not first.trainable:
            distributed.broadcast(by_weight.weight.data, 0)
            torch.testing.assert_close(by_weight.to_dense(), first.to_dense(), atol=0.02, rtol=0)


def check_a_sharded_checkpoint(folder):
    whole = SparseLinear.from_dense(pruned_linear(22, 14), trainable=True)
    source, target = copy.deepcopy(whole), SparseLinear(22, 14, trainable=True)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    dcp.save(fully_shard(source, mesh=mesh).state_dict(), checkpoint_id=folder)
    state = fully_shard(target, mesh=mesh).state_dict()
    dcp.load(state, checkpoint_id=folder)
    target.load_state_dict(state)
    assert_same(output_and_gradient(target, 22), output_and_gradient(whole, 22))


def run_rank(rank, folder):
    rendezvous = (folder / "rendezvous").as_uri()
    distributed.init_process_group("gloo", rendezvous, datetime.timedelta(minutes=2), 2, rank)
    check_single_layers()
    check_a_pair_with_one_exchange()
    check_memory_and_8_bits()
    check_4_bits()
    check_broadcasts(rank)
    check_a_sharded_checkpoint(folder / "checkpoint")
    distributed.destroy_process_group()


def test_two_processes_compute_what_one_does(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, tmp_path]
    assert subprocess.run(command, env=environment, timeout=300).returncode == 0


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
