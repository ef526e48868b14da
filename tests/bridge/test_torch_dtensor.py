"""The ops on DTensors, in two processes."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import torch_bridge
from tests import ROOT
from tests.support.tensors import assert_equal, normal


@pytest.mark.parametrize("check", ["softmax", "recurrent", "serving"])
def test_two_ranks_give_what_one_does(tmp_path, check):
    command = [sys.executable, "-m", "tests.support.ranks"]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "meeting", check], cwd=ROOT) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_a_shard_runs_where_it_lies(place):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        q = normal(2, 70, 4, 64, device=place.device)
        shard = DTensor.from_local(q, init_device_mesh(place.device, (1,)), [Shard(2)])
        assert_equal(torch_bridge.attention(shard, shard, shard).to_local(), torch_bridge.attention(q, q, q))
    finally:
        dist.destroy_process_group()
