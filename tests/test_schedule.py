import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.pipelining.schedules import _get_1f1b_rank_ops

from steptime.simulation.schedule import ChunkTimes, play, warmup

seconds = st.floats(0.1, 10)


def torch_order(stage, stages, chunks, microbatches, warm):
    """(is forward, virtual stage, micro-batch), in the order of PyTorch's own 1F1B schedules."""
    passes = microbatches * chunks
    warm = min(warm, passes)
    actions = _get_1f1b_rank_ops(
        *(chunks, stages, warm, passes - warm, warm, stage),
        lambda step: step // stages % chunks * stages + stage,
        lambda step: (chunks - 1 - (step - warm) // stages % chunks) * stages + stage,
    )
    return [
        (a.computation_type.name == "FORWARD", a.stage_index, a.microbatch_index)
        for a in actions
        if a
    ]


def one_event_at_a_time(schedule, microbatches, times):
    stages, chunks = len(times), len(times[0])
    queues = [
        torch_order(
            s, stages, chunks, microbatches, warmup(schedule, s, stages, chunks, microbatches)
        )
        for s in range(stages)
    ]
    clock, arrives = [0.0] * stages, {}
    while any(queues):
        for s, queue in enumerate(queues):
            while queue:
                forward, virtual, batch = queue[0]
                source = virtual - 1 if forward else virtual + 1
                if 0 <= source < stages * chunks and (forward, source, batch) not in arrives:
                    break
                each = times[s][virtual // stages]
                clock[s] = max(clock[s], arrives.get((forward, source, batch), 0.0)) + (
                    each.forward_s[batch == 0]
                    if forward
                    else each.backward_s[batch == microbatches - 1]
                )
                delay_s = each.forward_delay_s if forward else each.backward_delay_s
                arrives[queue.pop(0)] = clock[s] + delay_s
    return clock


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["1f1b", "gpipe", "interleaved"]), st.integers(2, 5))
def test_playing_agrees_with_a_plain_event_loop(data, schedule, stages):
    chunks = data.draw(st.integers(2, 3)) if schedule == "interleaved" else 1
    microbatches = data.draw(st.integers(1, 30)) * (stages if chunks > 1 else 1)
    chunk = st.builds(
        ChunkTimes,
        forward_s=st.tuples(seconds, seconds),
        backward_s=st.tuples(seconds, seconds),
        forward_delay_s=seconds,
        backward_delay_s=seconds,
    )
    times = [[data.draw(chunk) for _ in range(chunks)] for _ in range(stages)]
    ends = [max(stage) for stage in play(schedule, microbatches, times)]
    assert ends == pytest.approx(one_event_at_a_time(schedule, microbatches, times))


@pytest.mark.parametrize(("schedule", "chunks"), [("1f1b", 1), ("gpipe", 1), ("interleaved", 4)])
def test_even_stages_have_the_textbook_bubble(schedule, chunks):
    each = ChunkTimes(forward_s=(1 / chunks,) * 2, backward_s=(2 / chunks,) * 2)
    ends = play(schedule, 640, [[each] * chunks] * 8)
    assert ends[0][0] == pytest.approx(3 * (640 + 7 / chunks))
