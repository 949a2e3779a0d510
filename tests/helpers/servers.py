"""llama.cpp and Ollama, each on a loopback port of its own."""

import json
import os
import shlex
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from toy_tokenizers import (
    corpus,
    random_texts,
)


def llama(program):
    return str(Path(os.environ["CRIALM_LLAMA_CPP"]) / f"llama-{program}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def llama_server(*flags):
    port = free_port()
    command = [llama("server"), "-m", "model.gguf", "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    return serve([*command, *flags], port, "health")


@contextmanager
def serve(command, port, ready, **options):
    """A server of our own, once its route `ready` answers, and a function that posts to it."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), 60) as reply:
            return json.load(reply)

    with (
        open("server.log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, **options) as server,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None, Path("server.log").read_text(errors="replace")
                with suppress(OSError):
                    opener.open(f"http://127.0.0.1:{port}/{ready}", timeout=60).close()
                    break
                time.sleep(0.1)
            yield post
        finally:
            runners = psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
            for process in [server, *runners]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def ollama():
    """A server with a home, a models folder and a port of its own: how to post to it, and run commands."""
    port, home = free_port(), tempfile.mkdtemp(dir=Path.cwd())
    env = {
        "PATH": os.environ["PATH"],
        "HOME": home,
        "OLLAMA_MODELS": f"{home}/models",
        "OLLAMA_NO_CLOUD": "1",
    }
    env |= {"OLLAMA_HOST": f"127.0.0.1:{port}"}

    def run(line):
        command = [os.environ["CRIALM_OLLAMA"], *shlex.split(line)[1:]]
        done = subprocess.run(command, env=env, input="", capture_output=True, encoding="utf-8", timeout=60)
        assert done.returncode == 0, done.stderr

    with serve([os.environ["CRIALM_OLLAMA"], "serve"], port, "api/version", env=env) as post:
        yield post, run


def ask_ollama(post, name, messages, limit=40, **more):
    options = {"temperature": 0, "num_thread": 1, "num_predict": limit}
    return post("api/chat", model=name, messages=messages, stream=False, options=options, **more)


def ask_llama(post, messages):
    choice = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=60)["choices"][0]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"].removeprefix(" ")


def check_ids(post, tokenizer, count):
    for text in random_texts(count) + corpus()[:10]:
        assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
