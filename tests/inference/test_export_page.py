"""The commands of docs/export.md, as written, up to the uploads."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from chat_models import save_taught_model
from scripts import ROOT, call
from servers import free_port, llama, ollama, serve
from toy_tokenizers import make_tokenizer

from tokenizer.chat_format import Message

PAGE = (ROOT / "docs/export.md").read_text("utf-8")
ANSWER = "the llama"


def command(start):
    """The page's first that begins so, as words."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    commands = [text.strip() for text in re.split(r"#.*|&&?|\n", lines)]
    return shlex.split(next(text for text in commands if text.startswith(start)))


@pytest.fixture(autouse=True)
def exports():
    chat = [Message("user", "Hello!"), Message("assistant", ANSWER)]
    save_taught_model(make_tokenizer("ours"), "out/sft/run/final", [chat], steps=100)
    Path("out/sft/run/settings.json").write_text('{"kind": "sft"}')
    for start in ("python export.py --out", "python export.py --format hf"):
        call("export", *command(start)[2:])


def test_transformers_answers(capsys):
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    assert capsys.readouterr().out == ANSWER + "\n"


@pytest.mark.llama_cpp
def test_llama_server_answers_the_request():
    port = free_port()  # in place of the default one, which may be another program's
    server = [llama("server"), *command("llama-server")[1:], "--port", str(port), "-t", "1"]
    request = [word.replace(":8080/", f":{port}/") for word in command("curl")]
    assert request != command("curl")
    with serve(server, port, "health"):
        reply = subprocess.check_output(request, env={"PATH": os.environ["PATH"]}, timeout=60)
    assert json.loads(reply)["choices"][0]["message"]["content"] == ANSWER


@pytest.mark.ollama
def test_ollama_answers_under_the_name_that_would_be_pushed():
    with ollama() as (post, run):
        for start in ("ollama create", "ollama run", "ollama cp"):
            run(shlex.join(command(start)))
        messages = [{"role": "user", "content": "Hello!"}]
        name = command("ollama push")[-1]
        reply = post("api/chat", model=name, messages=messages, stream=False, options={"num_thread": 1})
    assert reply["message"]["content"] == ANSWER
