import re
import shlex
import subprocess
import sys

import pytest

import steptime

JOB = ["--gpus", 32, "--global-batch", 64]
COMMANDS = [
    ["cost", "all_reduce", "1G", "--ranks", 64],
    ["predict", "deepseek-v3", "--layers", 6, "--tp", 2, "--sp", "--pp", 2, "--ep", 16, *JOB],
    ["predict", "gpt3-175b", "--framework", "megatron", "--tp", 8, "--pp", 2, "--cp", 2, *JOB],
    ["plan", "llama-3.1-8b", *JOB],
    ["plan", "llama-3.1-405b", *JOB],
    ["presets"],
]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: " ".join(words[:2]))
def test_text_fits_80_columns_and_json_stands_alone(run, words):
    text, data = run(*words), run(*words, "--json")
    assert max(map(len, text.out.splitlines())) <= 80
    assert not re.search("[\x1b\u2026]", text.out)
    assert data.json["schema_version"] == 1
    failed = any(finding["severity"] == "error" for finding in data.json["findings"])
    assert text.status == data.status == int(failed)


def test_the_documented_keys_are_there(run):
    result = run("predict", "7B", "--gpus", 16, "--json").json
    assert result.keys() >= {
        *("parameters", "layout", "step_time_s", "step_time_range_s", "peak_memory_bytes"),
        *("reserved_memory_bytes", "fits", "collectives"),
    }
    assert result["layout"].keys() >= {
        *("dp", "zero", "shard_group", "tp", "sp", "cp", "pp", "vpp", "ep", "micro_batch"),
        *("recompute", "schedule", "reshard", "bucket_bytes"),
    }
    assert result["collectives"][0].keys() >= {
        *("op", "axis", "group_size", "dtype", "size_bytes", "count", "bytes_sent_per_rank"),
        *("time_s", "exposed_s"),
    }
    assert result["findings"][0].keys() == {
        *("code", "severity", "message", "evidence", "fix", "ranks", "hosts")
    }
    assert result == steptime.predict("7B", gpus=16).to_dict()


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("predict lama-3.1-8b", "Did you mean llama-3.1-8b"),
        ("predict missing/dir/config.json", "missing/dir/config.json"),
        ("predict", "No model"),
        ("predict 7B --gpu h300", "--gpu"),
        ("predict 7B --tp 0", "--tp"),
        ("predict 7B --imbalance nan", "--imbalance"),
        ("predict 7B --recompute some", "none, selective or full"),
        ("predict 7B --bucket-size 25", "--bucket-size"),
        ("predict 7B --gpus 1 --global-batch 4000000", "counts sequences"),
        ("predict 7B --fabric nowhere", "nowhere"),
        ("plan 7B --tpp 2", "--tpp"),
        ("cost gather 1G --ranks 8", "all_gather"),
        ("cost all_reduce 1G", "--ranks"),
        ("cost all_reduce 1G --ranks 8 --latency 5us", "--busbw"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run, words, named):
    outcome = run(*words.split(), "--json")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert named in outcome.err


@pytest.mark.parametrize(
    ("words", "value"), [("--sp", True), ("--sp 1", True), ("--sp 0", False), ("--no-sp", False)]
)
def test_a_switch_may_take_a_value(run, words, value):
    assert run("predict", "1B", "--tp", 2, *words.split(), "--json").json["layout"]["sp"] is value


def test_a_users_text_stays_text(run, tmp_path):
    path = tmp_path / "[red]$(x) y\x1b[2J.json"
    path.write_text('{"model_type": "gpt2", "n_layer": 2}')
    out = run("plan", path).out
    assert "[red]$(x) y?[2J" in out
    assert "\x1b" not in out
    assert shlex.split(steptime.plan(path).layouts[0].command)[2] == str(path)


def test_planning_imports_nothing_heavy():
    code = (
        "import sys; from steptime.cli.main import main; main(['plan', 'gpt2', '--json']); "
        "sys.exit(bool({'torch', 'numpy', 'huggingface_hub', 'yaml'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_every_public_name_resolves():
    assert [getattr(steptime, name).__name__ for name in steptime.__all__] == steptime.__all__
