"""What the data benchmarks share: real text at any size, and a script run as a user runs it."""

import json
import os
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def real_texts(folder):
    """The `text` of each record in the folder's zh/ and en/ JSON Lines files."""
    paths = sorted([*folder.glob("zh/*.jsonl"), *folder.glob("en/*.jsonl")])
    return [json.loads(line)["text"] for path in paths for line in path.read_bytes().splitlines()]


def write_corpus(path, texts, megabytes, array=False):
    """Repeat `texts` up to the size, each copy numbered so that none is dropped as a duplicate."""
    with path.open("wb") as file:
        file.write(b"[" * array)
        for number in count():
            # A stride through the list, so that any size holds the same mixture.
            record = {"text": f"{number} {texts[number * 7919 % len(texts)]}"}
            file.write(json.dumps(record, ensure_ascii=False).encode())
            if file.tell() >= megabytes * 1e6:
                break
            file.write(b"," if array else b"\n")
        file.write(b"]" * array)
    return number + 1


def run(script, *args, cwd, stop_at=None):
    """Seconds to the end, or to the first line that `stop_at` matches, and peak resident MiB.

    At that line the script gets SIGTERM, and so saves and stops.
    """
    # Through a small parent: a child's peak starts at the size of the process that forked it.
    command = [sys.executable, __file__, sys.executable, "-u", ROOT / script, *args]
    start, seconds, output = time.perf_counter(), None, []
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "cwd": cwd}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        child = int(process.stdout.readline())
        for line in process.stdout:
            output.append(line)
            if stop_at and seconds is None and stop_at.search(line):
                seconds = time.perf_counter() - start
                os.kill(child, 15)
    if seconds is None and (stop_at or process.returncode):
        sys.exit("".join(output))
    return seconds or time.perf_counter() - start, int(output[-1]) / 1024, "".join(output[:-1])


if __name__ == "__main__":
    started = subprocess.Popen(sys.argv[1:])
    print(started.pid, flush=True)
    _, status, usage = os.wait4(started.pid, 0)
    print(f"\n{usage.ru_maxrss}")  # KiB on Linux
    sys.exit(status != 0)
