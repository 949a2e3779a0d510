"""The commands of docs/corpora.md and docs/guide.zh.md, on small files laid out like the public corpora."""

import json
import math
import random
import re
import shlex
from fnmatch import fnmatch
from pathlib import Path
from string import Template

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scripts import ROOT, call
from servers import ask_ollama, ollama

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_curves")]

PAGE = (ROOT / "docs/corpora.md").read_text("utf-8")
GUIDE = (ROOT / "docs/guide.zh.md").read_text("utf-8")
ZH = [chr(code) for code in range(0x4E00, 0x4E00 + 100)]
WIKI_ZH = [chr(code) for code in range(0x9F00, 0x9F00 + 50)]
EN = ["river", "stone", "cloud", "apple", "green", "walks", "under", "small", "light", "north"]
RECORDS = 24  # in a file of chats or pairs


def text(rng, words, count=6):
    return (" " if words is EN else "").join(rng.choices(words, k=count))


def turns(prompt, answer, **fields):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer, **fields}]


def chinese_page(rng):
    return {"text": text(rng, ZH, 60), "score": 0.8, "source": "CCI3"}


def wikipedia_article(rng):
    return {"completion": text(rng, WIKI_ZH, 30), "source": "wikipedia.zh2307"}


def minimind_chat(rng):
    return {"conversations": turns(text(rng, ZH), text(rng, ZH), reasoning_content=text(rng, ZH))}


def minimind_pair(rng):
    prompt = text(rng, ZH)
    return {"chosen": turns(prompt, text(rng, ZH)), "rejected": turns(prompt, text(rng, ZH))}


def english_page(rng):
    origin = {"id": "<urn:uuid:0>", "dump": "CC-MAIN-2013-20", "url": "", "file_path": "", "language": "en"}
    scores = {"language_score": 0.9, "token_count": 100, "score": 3.1, "int_score": 3}
    return {"text": text(rng, EN, 100), **origin, **scores}


def smoltalk_chat(rng):
    return {"messages": turns(text(rng, EN), text(rng, EN)), "source": "smol-magpie-ultra"}


def ultrafeedback_pair(rng):
    prompt = text(rng, EN)
    chosen, rejected = turns(prompt, text(rng, EN)), turns(prompt, text(rng, EN))
    sides = {"chosen": chosen, "rejected": rejected, "messages": chosen}
    return {"prompt": prompt, "prompt_id": "0", **sides, "score_chosen": 8.0, "score_rejected": 3.0}


# Each repository's files: a name, what makes a record, and how many. Some are there to be left behind.
WEB_ZH = [(f"{score}/{n:06}.parquet", chinese_page, 10) for score in ("3_4", "4_5") for n in range(40)]
WEB_EN = [(f"sample/{size}BT/{n:03}_00000.parquet", english_page, 4) for size in (10, 100) for n in range(14)]
MINIMIND = [
    ("sft_t2t_mini.jsonl", minimind_chat, RECORDS),
    ("sft_t2t.jsonl", minimind_chat, RECORDS),
    ("dpo.jsonl", minimind_pair, RECORDS),
]
ULTRAFEEDBACK = [
    (f"data/{split}-00000-of-00001.parquet", ultrafeedback_pair, RECORDS)
    for split in ("train_prefs", "train_sft", "train_gen", "test_prefs")
]
WIKI = "wikipedia-cn-20230720-filtered"
HUBS = {
    "hf": {
        "opencsg/Fineweb-Edu-Chinese-V2.1": WEB_ZH,
        f"pleisto/{WIKI}": [(f"{WIKI}.json", wikipedia_article, 30)],
        "jingyaogong/minimind_dataset": MINIMIND,
        "HuggingFaceFW/fineweb-edu": WEB_EN,
        "HuggingFaceTB/smol-smoltalk": [
            ("data/train-00000-of-00004.parquet", smoltalk_chat, RECORDS),
            ("data/test-00000-of-00001.parquet", smoltalk_chat, RECORDS),
        ],
        "HuggingFaceH4/ultrafeedback_binarized": ULTRAFEEDBACK,
    },
    "modelscope": {
        "opencsg/Fineweb-Edu-Chinese-V2.1": WEB_ZH,
        f"AI-ModelScope/{WIKI}": [(f"{WIKI}.jsonl", wikipedia_article, 30)],
        "gongjy/minimind_dataset": MINIMIND,
        "AI-ModelScope/fineweb-edu": WEB_EN,
        "AI-ModelScope/smoltalk": [
            ("data/all/train-00000-of-00009.parquet", smoltalk_chat, RECORDS),
            ("data/all/test-00000-of-00001.parquet", smoltalk_chat, RECORDS),
            ("data/longalign/train-00000-of-00001.parquet", smoltalk_chat, RECORDS),
        ],
        "HuggingFaceH4/ultrafeedback_binarized": ULTRAFEEDBACK,
    },
}


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records), "utf-8")
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def pretend_to_download(words):
    """Make the files that the command would fetch. Both hubs' clients match --include with fnmatch."""
    hub, _, repository, *rest = words
    first_flag = rest.index("--repo-type")
    flags = dict(zip(rest[first_flag::2], rest[first_flag + 1 :: 2], strict=True))
    patterns = rest[:first_flag] or [flags["--include"]]
    for name, make_record, count in HUBS[hub][repository]:
        if any(fnmatch(name, pattern) for pattern in patterns):
            rng = random.Random(name)
            write_records(Path(flags["--local-dir"], name), [make_record(rng) for _ in range(count)])


def commands_under(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines()


def follow_recipe(heading, run, hub):
    """As a reader does: one budget, one hub's downloads, and every other line."""
    variables = {}
    for line in commands_under(heading):
        words = shlex.split(Template(line).substitute(variables))
        if words[0].startswith("RUN="):
            if words[0] == f"RUN={run}":
                variables = dict(word.split("=") for word in words)
        elif words[0] in HUBS:
            if words[0] == hub:
                pretend_to_download(words)
        else:
            assert words[0] == "python", line
            call(words[1].removesuffix(".py"), *words[2:])


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def losses(run):
    records = map(json.loads, (run / "metrics.jsonl").read_text("utf-8").splitlines())
    return [record["loss"] for record in records if "loss" in record]


@pytest.mark.parametrize(
    ("heading", "run", "hub", "web_files"),
    [
        ("Chinese", "zh-night", "hf", 4),  # a tenth of 4_5/
        ("Chinese", "zh-week", "modelscope", 12),
        ("English", "en-night", "modelscope", 3),
        ("English", "en-week", "hf", 9),
    ],
)
def test_recipe_goes_from_downloads_to_a_tuned_model(heading, run, hub, web_files, monkeypatch, capsys):
    follow_recipe(heading, run, hub)
    output = capsys.readouterr().out

    sources = read_json(f"data/{run}/meta.json")["sources"]
    assert sum("web_" in name for name in sources) == web_files
    if heading == "Chinese":
        (wiki,) = (source for name, source in sources.items() if "wiki_zh" in name)
        assert wiki["documents"] == 30
        assert wiki["tokens"] < 1.1 * wiki["characters"]  # the tokenizer knows its own characters too
    # Every record of the one file that is meant, and none of the other splits.
    assert f"training: {RECORDS} conversations" in output
    assert sum(map(int, re.findall(r"(?:training|validation): (\d+) pairs", output))) == RECORDS

    base, sft, dpo = (Path("out", run, stage) for stage in ("base", "sft", "dpo"))
    assert losses(base)[-1] < losses(base)[0] - 1
    assert f"starting from {base / 'final'}" in (sft / "train.log").read_text("utf-8")
    assert f"starting from {sft / 'final'}" in (dpo / "train.log").read_text("utf-8")
    assert losses(dpo)[0] == pytest.approx(math.log(2), abs=1e-4)  # the reference is the SFT model


def test_dry_run_makes_the_plan_in_the_table(capsys):
    (command,) = commands_under("Other GPUs and budgets")
    call("pretrain", *shlex.split(command)[2:])
    output = capsys.readouterr().out

    preset = re.search(r"preset (\w+):", output)[1]
    parameters = int(re.search(r"([\d,]+) parameters \(dim", output)[1].replace(",", ""))
    tokens = int(re.search(r"updates, ([\d,]+) tokens", output)[1].replace(",", ""))
    assert f"`{preset}`, {parameters / 1e6:.0f}M parameters" in PAGE
    assert f"| pretraining | 8 hours, {tokens / 1e9:.1f}B tokens |" in PAGE


def blocks(kind, heading):
    section = GUIDE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{kind}\n(.*?)```", section, re.DOTALL)


def follow_guide(heading, run_ollama=None):
    """Its first block of commands. In the section on sharing, the second has the uploads."""
    for line in blocks("sh", heading)[0].splitlines():
        words = shlex.split(line.removesuffix(" &&"))
        if words[0] in HUBS:
            pretend_to_download(words)
        elif words[0] == "ollama":
            run_ollama(line)
        else:
            call(words[1].removesuffix(".py"), *words[2:])


@pytest.mark.ollama
def test_the_chinese_guide_goes_from_downloads_to_a_named_model_in_ollama(capsys):
    follow_guide("训练一个晚上")
    assert all(Path("out/zh", stage, "final").exists() for stage in ("base", "sft", "dpo"))

    for script, record in zip(("data_process", "sft", "dpo"), blocks("json", "用自己的数据"), strict=True):
        Path("own.jsonl").write_text(record, "utf-8")
        flags = (
            ["--tokenizer", "data/zh"]
            if script == "data_process"
            else ["--init_from", "out/zh/sft", "--show", 2, "--data"]
        )
        call(script, *flags, "own.jsonl")
    assert "不知道" in capsys.readouterr().out

    (identity,) = blocks("json", "给它起名字")
    Path("identity.jsonl").write_text(identity, "utf-8")
    answer = json.loads(identity.splitlines()[0])["answer"]
    follow_guide("给它起名字")
    follow_guide("对话")
    assert capsys.readouterr().out.strip().endswith(answer)
    with ollama() as (post, run):
        follow_guide("导出到 Ollama", run)
        said = ask_ollama(post, "xiaotuo", [{"role": "user", "content": "你是谁？"}], 60)
    assert said["message"]["content"] == answer
    follow_guide("分享")
    assert Path("xiaotuo-hf/README.md").exists()
