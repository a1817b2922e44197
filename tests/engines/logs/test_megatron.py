import gzip
import json

import pytest
from commands import SHARED
from megatron_logs import arguments, line, memory, nemo_line

from runner.engines.logs import text
from runner.engines.logs.megatron import read_megatron_log
from runner.engines.logs.megatron_steps import cut_short, measure_log
from runner.engines.worker_protocol import RunFailed

LOGS = SHARED / "megatron-logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text()) if LOGS.exists() else {}
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"the real logs are not in {LOGS}"))


@pytest.fixture
def read(tmp_path):
    def of(*lines):
        (path := tmp_path / "log").write_text("\n".join(lines))
        return read_megatron_log(path)

    return of


def status(log):
    try:
        measure_log(log, warmup=0)
    except RunFailed as failure:
        return failure.status
    return "ok"


def times_ms(log):
    return pytest.approx([1000 * iteration.seconds for iteration in log.iterations])


@pytest.mark.parametrize("name", list(EXPECTED) or [ABSENT])
def test_a_real_log_gives_its_expected_values(name):
    log, expected = read_megatron_log(LOGS / name), EXPECTED[name]
    assert expected["iteration_times_ms"] == times_ms(log)
    assert [iteration.tflops for iteration in log.iterations if iteration.tflops] == expected["tflops"]
    peak_mb = max((1024 * rank["peak_memory_gib"] for rank in log.memory.values()), default=0)
    assert peak_mb == pytest.approx(expected["max_allocated_mb"] or 0, rel=1e-6)
    assert status(log) == expected["status"]


def test_skipped_steps_and_warm_up_are_not_timed(read):
    log = read(line(1, 900, loss=None, skipped=1), line(2, 500), line(3, 100), line(4, 10, skipped=1), line(5, 120))
    measured = measure_log(log, warmup=1)
    assert measured.samples["step_time_s"] == pytest.approx([0.1, 0.12])
    assert measured.method == {"warmup_steps": 1, "timed_steps": 2, "skipped_steps": 2}


def test_a_skip_that_only_deepspeed_reports_is_not_timed(read):
    totals = {1: 0, 2: 1, 3: 1}
    log = read(*(f"[INFO] [Rank 0] step={n}, skipped={total}, lr=[0]\n{line(n, n)}" for n, total in totals.items()))
    assert [iteration.skipped for iteration in log.iterations] == [False, True, False]


def test_a_log_of_skipped_steps_alone_is_a_failure(read):
    with pytest.raises(RunFailed, match="No step was timed: of 2 printed, 2 were skipped"):
        measure_log(read(line(1, 5, loss=None, skipped=1), line(2, 5, loss=None, skipped=1)), warmup=0)


def test_only_steps_at_the_last_batch_size_are_timed(read):
    log = read(line(1, 10, batch=8), line(2, 10, batch=8), line(3, 25, batch=16), line(4, 20, batch=16))
    assert measure_log(log, warmup=1).samples["step_time_s"] == [0.02]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (line(3, 10, loss=None), "diverged"),
        (line(3, 10, loss="nan"), "diverged"),
        (line(3, 10, loss=None, skipped=1, nans=1), "diverged"),
        ("[rank0]: RuntimeError: Rank 0, node a, device 0: found NaN in local forward loss calculation", "diverged"),
        (line(3, 10, loss=None, skipped=1), "ok"),
        (line(3, 10)[:130], "ok"),
        ("RuntimeError: NCCL error\n[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "oom"),
        ("node-3: torch.distributed.DistBackendError: NCCL error: unhandled system error", "crashed"),
        ("[after training is done] datetime: 2024-01-01\nAttributeError: at exit", "ok"),
        ("ImportError: no apex, going on without\n" + line(3, 10), "ok"),
    ],
)
def test_the_ending_decides_the_status(read, ending, expected):
    assert status(read(line(1, 10), line(2, 10), ending)) == expected


TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()'
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***"
STEP_CANCELLED = "slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 2025-01-01T00:00:00 ***"
WATCHDOG = "[rank5]:[E101 ProcessGroupNCCL.cpp:607] [Rank 5] Watchdog caught collective operation timeout: WorkNCCL"
LOST_PEER = "[rank1]: RuntimeError: Connection closed by peer"
TORCHRUN = f"{TRACEBACK}\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n  exitcode  : 1 (pid: 4)"
DEATHS = [
    (WATCHDOG, "crashed"),
    (f"{WATCHDOG}\n{TIME_LIMIT}", "crashed"),
    (f"{TIME_LIMIT}\n{LOST_PEER}", "timeout"),
    ("=>> PBS: job killed: walltime 3620 exceeded limit 3600", "timeout"),
    (f"slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2025-01-01T00:00:00 ***\n{LOST_PEER}", "cancelled"),
    (TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION"), "cancelled"),
    (TIME_LIMIT.replace("TIME LIMIT", "NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), "crashed"),
    (f"srun: error: b: task 9: Exited with exit code 1\n{STEP_CANCELLED}", "crashed"),
    (
        f"{TRACEBACK}\ntorch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 15",
        "cancelled",
    ),
    (f"{TRACEBACK}\nKeyboardInterrupt", "cancelled"),
    (f"{TRACEBACK}\nAssertionError", "crashed"),
    (f"{TRACEBACK}\nStopIteration", "crashed"),
    ("W0101 00:00:00 api.py:688] Received Signals.SIGTERM death signal, shutting down workers", "cancelled"),
    (TORCHRUN, "crashed"),
    ("E0101 api.py:869] failed (exitcode: -9) local_rank: 2 (pid: 4) of binary: python", "crashed"),
    ("Fatal Python error: Segmentation fault", "crashed"),
    ("run.sh: line 12:  4242 Killed                  python pretrain_gpt.py", "crashed"),
    ("Memory access fault by GPU node-4 (Agent handle: 0x55) on address 0x7f. Reason: Unknown.", "crashed"),
    ("mpirun noticed that process rank 3 with PID 0 on node b exited on signal 9 (Killed).", "crashed"),
    (f"{LOST_PEER}\nslurmstepd: error: Detected 2 oom-kill event(s) in StepId=7.0 cgroup.", "oom"),
    ("srun: error: b: tasks 8-15: Out Of Memory", "oom"),
    (f"{TRACEBACK}\nMemoryError", "oom"),
    (f"[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n{LOST_PEER}\n{TORCHRUN}\n{STEP_CANCELLED}", "oom"),
    (f"{TORCHRUN}\n  traceback : {TRACEBACK}\n  torch.OutOfMemoryError: HIP out of memory. Tried to allocate", "oom"),
    ("terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: out of memory", "oom"),
    ("torch.distributed.DistBackendError: NCCL error\nLast error:\nCuda failure 2 'out of memory'", "oom"),
    ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "oom"),
    (f"{line(3, 10)}[rank2]: torch.OutOfMemoryError: CUDA out of memory.", "oom"),
    (f"{TIME_LIMIT}\n{line(3, 10)}", "timeout"),
]


@pytest.mark.parametrize(("ending", "expected"), DEATHS)
def test_a_job_that_died_is_not_ok_unless_it_was_started_again(read, ending, expected):
    assert status(read(line(1, 10), line(2, 10), ending)) == expected
    for restart in ([arguments(seed=1), line(3, 20)], [line(1, 20)], [line(4, 20), line(5, 20)]):
        assert status(read(line(1, 10), line(2, 10), ending, *restart)) == "ok"


@pytest.mark.parametrize(
    "ending",
    [
        "io.py:7: UserWarning: upload failed: ConnectionError: reset",
        "WARNING:checkpointing: OSError: busy, trying again",
        "a:12:34 [0] alloc.h:99 NCCL WARN Cuda failure 'out of memory'",
        "[rank0]:W0101 00:00:00 convert_frame.py:1] Traceback (most recent call last):",
        f"Exception ignored in: <function Loader.__del__>\n{TRACEBACK}\nAttributeError: no _shutdown",
        "  exit_signal_handler ............ True\nTORCH_NCCL_ASYNC_ERROR_HANDLING=1 SIGLIP /data/bloom",
        f"{TIME_LIMIT}\n[exiting program after receiving SIGTERM.] datetime: 2025-01-01\n{STEP_CANCELLED}",
        "OSError: the upload failed\n[after training is done] datetime: 2025-01-01",
        f"`Trainer.fit` stopped: `max_steps=2` reached.\n{STEP_CANCELLED}",
    ],
)
def test_a_warning_or_an_orderly_end_is_no_death(read, ending):
    assert status(read(line(1, 10), line(2, 10), ending)) == "ok"


def test_the_way_out_of_a_time_limit_takes_every_step(read):
    log = read(*(line(n, n) for n in range(1, 6)), TIME_LIMIT)
    with pytest.raises(RunFailed, match=r"DUE TO TIME LIMIT.* give iters=4\."):
        measure_log(log, 1)
    assert measure_log(cut_short(log, 1, 4), 1).samples["step_time_s"] == [0.002, 0.003, 0.004, 0.005]


def test_primus_gives_each_steps_own_figures_and_not_their_running_mean(read):
    both = "(ms): 250.0/900.0 | throughput per GPU (TFLOP/s/GPU): 410.0/120.0"
    log = read(line(1, 2000), "[20251202 09:12:08][rank-7/8][INFO ] :" + line(2, 1).replace("(ms): 1.0", both))
    assert (times_ms(log), log.iterations[1].tflops) == ([2000, 250], 410)


def test_nemo_is_read_across_epochs(read):
    log = read(nemo_line(0, 9), nemo_line(1, 1.5), "Validation: iteration 1/2", nemo_line(2, 1.25, epoch=1, of_epoch=0))
    assert (times_ms(log), log.earlier_starts, log.unread) == ([9000, 1500, 1250], 0, [])
    metrics = measure_log(log, 1).metrics
    assert (metrics["loss"], metrics["peak_memory_gib"], log.iterations[0].global_batch) == (2.5, 3, 64)
    assert status(read(nemo_line(0, 9), nemo_line(1, 1, loss="nan"))) == "diverged"


def test_lines_that_ran_together_are_both_read(read):
    assert times_ms(read(line(1, 30) + line(2, 20), line(3, 10))) == [30, 20, 10]


@pytest.mark.parametrize(
    "broken",
    [
        line(4, 777).replace("777.0", "77[rank 3] saved\n7.0"),
        line(4, 777).replace("consumed", "[rank 3] saved\nconsumed"),
        line(4, 777).replace("4/", "4[rank 3] saved\n/"),
        line(4, 777).replace("777.0", "nan"),
    ],
)
def test_a_line_that_other_output_broke_is_counted_and_named(read, broken):
    log = read(line(1, 10), line(2, 10), line(3, 10), broken, line(5, 10))
    method = measure_log(log, 1).method
    assert (method["timed_steps"], method["unread_lines"]) == (3, 1)
    assert "1 of 5 steps' lines" in method["note"]
    assert "unread_lines" not in measure_log(cut_short(log, 1, 2), 1).method


def test_a_broken_line_that_another_rank_printed_whole_is_not_missed(read):
    assert read(line(1, 10)[:60], line(1, 10), line(2, 10), line(2, 10)[:60]).unread == []


def test_a_few_lines_cannot_stand_for_a_run_whose_others_are_unread(read):
    odd = (line(n, 10).replace("(ms)", "(min)") for n in range(3, 9))
    with pytest.raises(RunFailed, match=r"6 of 8 steps' lines, the first being `iteration 3/"):
        measure_log(read(line(1, 90), line(2, 50), *odd), 1)


def test_iters_takes_the_steps_before_a_crash(read):
    log = read(*(line(n, 10 * n) for n in range(1, 6)), "RuntimeError: NCCL error")
    assert measure_log(cut_short(log, 1, 2), 1).samples["step_time_s"] == [0.02, 0.03]


def test_of_several_starts_the_last_counts(read):
    first = (arguments(micro_batch_size=8), line(1, 99), memory(0, 9000), "RuntimeError: CUDA out of memory")
    log = read(*first, arguments(micro_batch_size=2), line(1, 30), memory(0, 2048), line(2, 20), arguments(seed=1))
    assert (
        times_ms(log),
        log.listing.arguments["micro_batch_size"],
        log.earlier_starts,
        status(log),
    ) == ([30, 20], "2", 1, "ok")
    assert log.memory == {0: {"peak_memory_gib": 2, "peak_reserved_gib": 4}}


def test_a_line_that_several_ranks_print_counts_once(read):
    assert times_ms(read(line(1, 30), line(1, 31), line(2, 20), line(1, 30), line(3, 10))) == [30, 20, 10]


@pytest.mark.parametrize(
    "saved",
    [
        lambda plain: plain.replace("\n", "\r\n"),
        lambda plain: plain.replace("\n", "\r"),
        lambda plain: "\ufeff" + plain,
        lambda plain: plain.replace("| ", "| \x1b[32m").replace(" |", "\x1b[0m |"),
        lambda plain: plain.replace(" ", "\N{NO-BREAK SPACE}"),
        lambda plain: "\0" * 5000 + "\n" + plain,
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, saved):
    monkeypatch.setattr(text, "BLOCK", 400)
    plain = "\n".join(line(n, n) for n in range(1, 30))
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(saved(plain).encode()))
    assert times_ms(read_megatron_log(path)) == list(range(1, 30))
