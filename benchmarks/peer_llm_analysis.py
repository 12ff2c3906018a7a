"""Prints how many layouts llm-analysis estimates in a second. Runs in its own environment."""

import logging
import time
from itertools import product

from llm_analysis.analysis import ActivationRecomputation, DSZeRO, LLMAnalysis
from llm_analysis.config import ModelConfig, ParallelismConfig, get_gpu_config_by_name

logging.disable()
model = ModelConfig(
    name="llama-70b",
    num_layers=80,
    n_head=64,
    hidden_dim=8192,
    vocab_size=128256,
    max_seq_len=8192,
    num_key_value_heads=8,
    expansion_ratio=3.5,
    model_type="llama",
)
gpu = get_gpu_config_by_name("h100-sxm-80gb")
grid = list(product((1, 2, 4, 8), (1, 2, 4, 8, 16), (1, 2), ActivationRecomputation, DSZeRO))
start = time.perf_counter()
for tp, pp, micro_batch, recompute, zero in grid * 5:
    analysis = LLMAnalysis(
        model,
        gpu,
        parallelism_config=ParallelismConfig(tp_size=tp, pp_size=pp, dp_size=1024 // (tp * pp)),
    )
    try:
        analysis.training(
            batch_size_per_gpu=micro_batch,
            global_batch_size=2048,
            seq_len=8192,
            activation_recomputation=recompute,
            ds_zero=zero,
        )
    except AssertionError:  # How it refuses a layout that does not fit. That counts as done.
        continue
print(5 * len(grid) / (time.perf_counter() - start))
