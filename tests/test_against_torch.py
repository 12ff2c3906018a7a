"""Predicted collectives and activations beside what real PyTorch does on CPUs."""

import json
import os
import subprocess
import sys
from collections import Counter

import gloo_jobs
import pytest
import torch
from gloo_jobs import CONFIG, SEQ_LEN, WORLD
from transformers import LlamaConfig, LlamaForCausalLM

import steptime


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, gloo_jobs.__file__]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=env) for rank in range(WORLD)]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0] * WORLD
    finally:
        for rank in ranks:
            rank.kill()
    calls = json.loads((folder / "calls.json").read_text())
    return {job: Counter(map(tuple, each)) for job, each in calls.items()}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def predicted(config, **options):
    result = steptime.predict(config, framework="torch", gpus=WORLD, seq_len=SEQ_LEN, **options)
    calls = Counter()
    for row in result.collectives:
        calls[row.op, row.size_bytes] += row.count
    return calls


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("fsdp", {}),
        ("no_reshard", {"reshard": False}),
        ("hybrid", {"shard_group": 2}),
    ],
)
def test_fsdp2_call_for_call(seen, config, job, options):
    assert predicted(config, zero=3, **options) == seen[job]


def test_ddp_buckets(seen, config):
    ours, theirs = (
        sorted(c.elements()) for c in (predicted(config, bucket_size="1MiB"), seen["ddp"])
    )
    assert sum(size for _, size in ours) == sum(size for _, size in theirs)
    # A layer's norms are placed together, so a bucket can be off by one of them.
    assert [size for _, size in ours] == pytest.approx([size for _, size in theirs], abs=2048)


def test_a_sequence_parallel_layer_is_two_regions(seen, config):
    one, two = (predicted(config, tp=WORLD, sp=True, layers=layers) for layers in (1, 2))
    layer = Counter({call: n for call, n in (two - one).items() if call[0] != "all_reduce"})
    assert layer == seen["mlp"] + seen["mlp"]


def test_llama_8b_has_the_calls_recorded_from_pytorch():
    def totals(zero, op):
        rows = steptime.predict("llama-3.1-8b", framework="torch", zero=zero).collectives
        rows = [row for row in rows if row.op == op]
        return sum(r.count for r in rows), round(sum(r.count * r.size_bytes for r in rows) / 1e9, 1)

    assert totals(0, "all_reduce") == (194, 32.1)
    assert totals(3, "all_gather") == (65, 30.0)
    assert totals(3, "reduce_scatter") == (33, 32.1)


def test_a_layers_activations_are_what_autograd_saves(tmp_path):
    def saved_by_torch(layers):
        values = CONFIG | {"num_hidden_layers": layers, "num_key_value_heads": 8}
        model, storages = LlamaForCausalLM(LlamaConfig(**values)).bfloat16(), {}
        weights = {each.untyped_storage().data_ptr() for each in model.parameters()}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(input_ids=torch.zeros(2, 128, dtype=torch.long), use_cache=False)
        return sum(each.nbytes() for at, each in storages.items() if at not in weights)

    def ours(layers):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        options = {"gpus": 1, "seq_len": 128, "micro_batch": 2, "layers": layers, "kv_heads": 8}
        return steptime.predict(tmp_path, **options).memory.activations_bytes

    assert ours(3) - ours(2) == pytest.approx(saved_by_torch(3) - saved_by_torch(2), rel=0.02)
