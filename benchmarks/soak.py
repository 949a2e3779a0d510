"""Kill both trainers with SIGKILL at random moments, some during a save, and compare the final weights."""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from sweep import trial

from training.locate import list_checkpoints

COMMON = (
    "--max_steps 120 --total_batch_size 4 --save_interval 7 --eval_interval 50 --log_interval 1 --device cpu"
)
COMMANDS = {
    "pretrain": f"pretrain --dim 32 --n_layers 2 --max_seq_len 64 {COMMON}",
    "sft": f"sft --init_from pretrain_whole {COMMON}",
}
# Each launch is a new process, forked from one that has only imported the libraries.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "matplotlib.figure"])


def launch(command, folder):
    process = _CONTEXT.Process(target=trial, args=(f"{command} --out_dir {folder}",))
    process.start()
    return process


def saving(folder):
    return {
        path.stat().st_mtime_ns
        for path in (*folder.glob("checkpoints/.*.partial"), *folder.glob(".final.partial"))
    }


def wait_for_a_moment(process, folder, generator):
    """Start-up, an ordinary update or a save, in about equal parts."""
    moment, log = generator.choice(["start", "update", "save"]), folder / "metrics.jsonl"
    size = log.stat().st_size if log.exists() else 0
    while moment != "start" and process.is_alive() and (not log.exists() or log.stat().st_size < size + 200):
        time.sleep(0.002)
    stale = {path.name for path in folder.glob("checkpoints/.*.partial")}
    while moment == "save" and process.is_alive():
        if {path.name for path in folder.glob("checkpoints/.*.partial")} - stale:
            break
        time.sleep(0.0005)
    time.sleep(generator.uniform(0, {"start": 1.0, "update": 0.5, "save": 0.01}[moment]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, generator = parser.parse_args().kills, random.Random(0)
    os.chdir(tempfile.mkdtemp())
    for name, command in COMMANDS.items():
        launch(command, f"{name}_whole").join()
        expected = Path(f"{name}_whole/final/model.safetensors").read_bytes()
        killed = in_saves = runs = 0
        while killed < kills // 2:
            runs += 1
            folder = Path(f"{name}_{runs}")
            while not (folder / "final").exists():
                before, process = saving(folder), launch(command, folder)
                if killed < kills // 2:
                    wait_for_a_moment(process, folder, generator)
                    process.kill()
                process.join()
                assert process.exitcode in (0, -9), f"{folder}: a launch ended with status {process.exitcode}"
                killed += process.exitcode == -9
                in_saves += bool(saving(folder) - before)
            assert "damaged" not in (folder / "train.log").read_text("utf-8") and list_checkpoints(folder)
            assert (folder / "final/model.safetensors").read_bytes() == expected, (
                f"{folder.resolve()} differs"
            )
        print(
            f"{name}: {killed} kills, {in_saves} during a save, over {runs} runs; each ended bit-identical",
            flush=True,
        )


if __name__ == "__main__":
    main()
