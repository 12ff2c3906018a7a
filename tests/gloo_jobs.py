"""One rank of real PyTorch jobs on gloo. Rank 0 writes down the collectives of a steady step."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

WORLD, SEQ_LEN = 4, 16
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 2048,
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        name = func.__name__.replace("_", "")
        for op in ("all_gather", "reduce_scatter", "all_reduce"):
            if "c10d" in func.namespace and op.replace("_", "") in name:
                leaves = torch.utils._pytree.tree_leaves((args, result))
                self.calls.append([op, max(x.nbytes for x in leaves if torch.is_tensor(x))])
        return result


def llama():
    return LlamaForCausalLM(LlamaConfig(**CONFIG))


def train(model):
    tokens = torch.randint(CONFIG["vocab_size"], (1, SEQ_LEN))
    model(input_ids=tokens, labels=tokens).loss.backward()


def ddp():
    model, calls = nn.parallel.DistributedDataParallel(llama(), bucket_cap_mb=1), []

    def hook(state, bucket):
        calls.append(["all_reduce", bucket.buffer().nbytes])
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    for _ in range(3):
        calls.clear()
        train(model)
    return calls


def fsdp(shape, reshard=True):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = llama()
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    train(model)
    with Recorder() as recorder:
        train(model)
    return recorder.calls


def sequence_parallel_mlp():
    mlp = llama().model.layers[0].mlp.bfloat16()
    plan = {
        "mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(nn.ModuleDict({"mlp": mlp}), init_device_mesh("cpu", (WORLD,)), plan)
    shape = (1, SEQ_LEN // WORLD, CONFIG["hidden_size"])
    with Recorder() as recorder:
        mlp(torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)).square().sum().backward()
    return recorder.calls


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    seen = {
        "ddp": ddp(),
        "fsdp": fsdp((WORLD,)),
        "no_reshard": fsdp((WORLD,), reshard=False),
        "hybrid": fsdp((2, 2)),
        "mlp": sequence_parallel_mlp(),
    }
    if rank == 0:
        (folder / "calls.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
