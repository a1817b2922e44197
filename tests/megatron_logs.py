"""Lines as Megatron-LM prints them."""


def line(number, ms, loss=7.5, skipped=0, nans=0, batch=16):
    told = "" if loss is None else f" lm loss: {loss} |"
    return (
        f" iteration {number:8}/    1000 | consumed samples: {number * batch:12} | "
        f"elapsed time per iteration (ms): {ms:.1f} | learning rate: 1.000E-04 | global batch size: {batch:5} |{told} "
        f"loss scale: 1.0 | grad norm: 1.250 | number of skipped iterations: {skipped:3} | "
        f"number of nan iterations: {nans:3} |"
    )


def nemo_line(step, seconds, loss=2.5, epoch=0, of_epoch=None):
    return (
        f"3: Training epoch {epoch}, iteration {step if of_epoch is None else of_epoch}/99 | lr: 1e-05 | "
        f"global_batch_size: 64 | global_step: {step} | max_memory_allocated: {3 * 2**30} | "
        f"reduced_train_loss: {loss} | train_step_timing in s: {seconds}"
    )


def memory(rank, peak_mb):
    return (
        f"[Rank {rank}] (after 1 iterations) memory (MB) | allocated: 100.0 | max allocated: {peak_mb} | "
        f"reserved: {2 * peak_mb} | max reserved: {2 * peak_mb}"
    )


def arguments(**values):
    listed = (f"  {name} {'.' * (48 - len(name))} {value}" for name, value in values.items())
    return "\n".join(["------------------------ arguments ------------------------", *listed])
