import copy
import gzip
import json
import math
import random
import re
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest
import torch
from chat_models import random_model, save_random_model
from printed_tables import cells
from scripts import call
from toy_tokenizers import ascii_tokenizer, corpus, make_tokenizer, smollm
from transformers import AutoModelForCausalLM, AutoTokenizer

import eval as eval_script
from cli import printable
from corpus.reading.encodings import Encodings
from corpus.reading.reader import Reader
from inference.eval_data import read_prompts
from inference.markdown import markdown_table
from inference.scoring import summed_loss
from saved_models.weights import save_model

# Model-written.
QUESTIONS = [
    ["What is the capital of France?", "Paris", "text", "a city, far away", "None", "A"],
    ["Which animal has wool?", "the shark", "the llama", "an eagle", "a small green frog", "B"],
    ["What is 3 + 4?", "007", "1.50", "7", "twelve", "C"],
    ["Water freezes into", "steam", "sand", "a loud noise", "ice", "D"],
    ["中国的首都是哪里？", "北京", "上海", "一条很长的河", "（无）", "A"],
    ["一年有几个月？", "三个", "十二个", "一百", "7", "B"],
]
COLUMNS = ["question", "A", "B", "C", "D", "answer"]


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_questions():
    write_lines("questions.jsonl", [dict(zip(COLUMNS, row, strict=True)) for row in QUESTIONS])


def evaluate(capsys, *files, model="model"):
    capsys.readouterr()
    call("eval", "--model", model, "--json", "--data", *files)
    return json.loads(capsys.readouterr().out)["results"]


def first_table(capsys):
    return cells(capsys.readouterr().out.split("\n\n")[0])


def lm_eval_results(folder):
    """lm-eval's reading of text.jsonl and questions.jsonl, set up as docs/evaluate.md says."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    def task(name, **fields):
        files = {"data_files": {"test": f"{name}.jsonl"}, "cache_dir": "cache"}
        return {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **fields}

    def prompt(doc):
        return ("Question: {}\nAnswer:" if doc["question"].isascii() else "问题：{}\n答案：").format(
            doc["question"]
        )

    tasks = [
        task(
            "text", output_type="loglikelihood_rolling", doc_to_text="", doc_to_target=lambda doc: doc["text"]
        ),
        task(
            "questions",
            output_type="multiple_choice",
            doc_to_text=prompt,
            doc_to_choice=lambda doc: [doc[letter] for letter in "ABCD" if doc[letter]],
            doc_to_target=lambda doc: "ABCD".index(doc["answer"]),
        ),
    ]
    return simple_evaluate(
        "hf",
        {"pretrained": str(folder), "dtype": "float32"},
        tasks=tasks,
        device="cpu",
        task_manager=TaskManager(include_defaults=False),
    )


def assert_agreement(capsys, folder, tolerance):
    reference = lm_eval_results(folder)
    text, questions = evaluate(capsys, "text.jsonl", "questions.jsonl", model=folder)
    bits = reference["results"]["text"]["bits_per_byte,none"]
    print(f"bits per byte: {text['bits_per_byte']} here, {bits} in lm-eval")
    assert text["bits_per_byte"] == pytest.approx(bits, rel=tolerance)
    samples = sorted(reference["samples"]["questions"], key=lambda sample: sample["doc_id"])
    for sample, pick, pick_norm in zip(samples, questions["picks"], questions["picks_norm"], strict=True):
        scores = torch.tensor([score for score, _ in sample["filtered_resps"]])
        lengths = torch.tensor([len(sample["doc"][letter]) for letter in "ABCD"[: len(scores)]])
        assert (pick, pick_norm) == (scores.argmax(), (scores / lengths).argmax())
    for name in ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr"):
        expected = reference["results"]["questions"][f"{name},none"]
        assert questions[name.replace("acc", "accuracy")] == pytest.approx(expected)


def test_lm_eval_opens_our_folder_and_agrees_past_the_context(capsys):
    save_random_model(context=24)
    write_lines("text.jsonl", [{"text": text} for text in ["a", *corpus()[:5]]])
    write_questions()
    assert_agreement(capsys, "model", 1e-5)


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.real_data
def test_smollm_agrees_with_lm_eval(capsys, real_data):
    files = ["zh/wiki_cmrc2018.jsonl", "en/wiki_demo.jsonl"]
    lines = [line for name in files for line in (real_data / name).read_text("utf-8").split("\n")[:2]]
    write_lines("text.jsonl", [{"text": json.loads(line)["text"][:200]} for line in lines])
    write_questions()
    for name in ("arc_easy", "piqa"):
        lines = (real_data / f"eval/{name}.jsonl").read_text("utf-8").split("\n")[3:6]
        with open("questions.jsonl", "a") as file:
            for record in map(json.loads, lines):
                question = record["query"].removeprefix("Question:").strip()
                columns = dict(zip("ABCD", record["choices"], strict=False))
                print(
                    json.dumps({"question": question, **columns, "answer": "ABCD"[record["gold"]]}), file=file
                )
    assert_agreement(capsys, smollm("SmolLM2-135M"), 5e-3)


def test_each_marked_token_is_scored_once():
    model, draw = random_model(30, context=8), random.Random(0)
    for layer in model.model.layers:  # with no attention, a token's loss is the same in any window
        layer.self_attn.o_proj.weight.data.zero_()
    for length in range(2, 40):
        ids, scored = draw.choices(range(30), k=length), draw.choices([True, False], k=length)
        logits = model(torch.tensor([ids[:-1]]))[0]
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
        expected = losses[torch.tensor(scored[1:])].sum().item()
        assert summed_loss(model, ids, scored) == pytest.approx(expected, rel=1e-5)


def test_a_long_window_never_has_all_its_logits():
    model, rows = random_model(30, context=2048), []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    summed_loss(model, [1] * 2001, [True] * 2001)
    assert sum(rows) == 2000 and max(rows) <= 512


def test_chat_loss_is_that_of_the_answers_in_transformers(capsys):
    save_random_model()
    write_lines("chats.jsonl", [{"instruction": "你好", "output": "hello the llama"}])
    tokenizer = AutoTokenizer.from_pretrained("model")
    ids = torch.tensor([tokenizer.encode("<|user|>你好<|assistant|>hello the llama</s>")])
    labels = ids.clone()
    labels[0, : len(tokenizer.encode("<|user|>你好<|assistant|>"))] = -100
    loss = AutoModelForCausalLM.from_pretrained("model")(ids, labels=labels).loss.item()
    [result] = evaluate(capsys, "chats.jsonl")
    assert (result["kind"], result["tokens"]) == ("chat", (labels >= 0).sum())
    assert (result["loss"], result["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-4)
    assert result["bits_per_byte"] == pytest.approx(loss * result["tokens"] / math.log(2) / 15, rel=1e-4)


def test_a_pair_is_won_by_the_answer_that_is_likelier_per_token_in_transformers(capsys):
    save_random_model()
    tokenizer, model = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")

    def loss_and_tokens(answer):
        ids = torch.tensor([tokenizer.encode(f"<|user|>你好<|assistant|>{answer}</s>")])
        labels = ids.clone()
        labels[0, : len(tokenizer.encode("<|user|>你好<|assistant|>"))] = -100
        return model(ids, labels=labels).loss.item(), int((labels >= 0).sum())

    answers = {
        text: loss_and_tokens(text) for text in ("a", "世界", "hello the llama", "other models, 1 2 3 4")
    }
    wins, wins_by_sum = [], []
    for number, (chosen, rejected) in enumerate(combinations(answers, 2)):
        write_lines(f"{number}.jsonl", [{"prompt": "你好", "chosen": chosen, "rejected": rejected}])
        wins.append(answers[chosen][0] < answers[rejected][0])
        wins_by_sum.append(math.prod(answers[chosen]) < math.prod(answers[rejected]))
    *each, pooled = evaluate(capsys, "*.jsonl")
    assert [result["accuracy"] for result in each] == wins != wins_by_sum and any(wins)
    assert (pooled["kind"], pooled["pairs"], pooled["accuracy"]) == ("pair", 6, sum(wins) / 6)
    assert each[0]["loss"] == pytest.approx(answers["a"][0], rel=1e-4)
    call("eval", "--model", "model", "--data", "*.jsonl")
    assert first_table(capsys)[1][:4] == ["*.jsonl", "6 pairs", "accuracy", "50.0%"]


def test_marked_answers_are_not_scored_and_fields_can_be_named(capsys):
    save_random_model()
    turns = [{"role": role, "content": "hello"} for role in ("user", "assistant") * 2]
    write_lines("first.jsonl", [{"say": "hello", "reply": "hello"}])
    write_lines("both.jsonl", [{"messages": turns}])
    write_lines("last.jsonl", [{"prompt": turns[:3], "completion": turns[3:]}])
    [first] = evaluate(capsys, "first.jsonl", "--prompt_field", "say", "--answer_field", "reply")
    both, last, _ = evaluate(capsys, "both.jsonl", "last.jsonl")
    assert both["tokens"] == 2 * first["tokens"] == 2 * last["tokens"]
    assert (first["bytes"], both["bytes"], last["bytes"]) == (5, 10, 5)
    assert both["loss"] == pytest.approx((first["loss"] + last["loss"]) / 2, rel=1e-5)


def test_a_data_folder_is_scored_on_its_held_out_tokens(capsys):
    save_random_model()
    write_lines("train.jsonl", [{"text": text} for text in corpus()[:5]])
    write_lines("val.jsonl", [{"text": "hello"}, {"text": "the llama"}])
    call("data_process", "train.jsonl", "--val_data", "val.jsonl", "--tokenizer", "model", "--out_dir", "own")
    ids = torch.tensor([AutoTokenizer.from_pretrained("model").encode("hello</s>the llama</s>")])
    loss = AutoModelForCausalLM.from_pretrained("model")(ids, labels=ids).loss.item()
    [result] = evaluate(capsys, "own")
    assert (result["kind"], result["tokens"]) == ("held_out", ids.numel() - 1)
    assert result["loss"] == pytest.approx(loss, rel=1e-4)
    assert result["bits_per_byte"] == pytest.approx(loss * result["tokens"] / math.log(2) / 14, rel=1e-4)
    call("data_process", "train.jsonl", "--out_dir", "other")
    with pytest.raises(SystemExit, match="other was made with another tokenizer"):
        evaluate(capsys, "other")


def test_held_out_bytes_are_the_texts_own_across_windows_and_dummy_spaces(capsys):
    save_model(Path("model"), random_model(400, context=2), make_tokenizer("llama2"))
    texts = [f"the 𠮷野家 {number} 🦙" for number in range(20)]
    write_lines("train.jsonl", [{"text": "hello the llama"}])
    write_lines("val.jsonl", [{"text": text} for text in texts])
    call("data_process", "train.jsonl", "--val_data", "val.jsonl", "--tokenizer", "model", "--out_dir", "own")
    [result] = evaluate(capsys, "own")
    assert result["tokens"] > 2 * 128 and result["bytes"] == len("".join(texts).encode())


@pytest.mark.parametrize(
    "record",
    [
        lambda text: {"text": text},
        lambda text: {"prompt": text, "answer": "There."},
        lambda text: {"prompt": "Where?", "chosen": "There.", "rejected": text},
        lambda text: {"question": "Where?", "A": "There.", "B": text, "answer": "A"},
    ],
    ids=["text", "chat", "pair", "choice"],
)
def test_text_that_a_tokenizer_loses_is_refused_or_if_rare_left_out_for_every_model(record, capsys):
    save_random_model()
    tokenizer = ascii_tokenizer()
    save_model(Path("lossy"), random_model(tokenizer.vocab_size), tokenizer)
    write_lines("lost.jsonl", [record("在山上 hill")] * 3)
    with pytest.raises(SystemExit, match="lost.jsonl: the tokenizer loses text in 3 of 3"):
        call("eval", "--model", "model", "lossy", "--data", "lost.jsonl")
    write_lines("rare.jsonl", [record("在山上 hill"), *[record("a hill")] * 10])
    write_lines("clean.jsonl", [record("a hill")] * 10)
    call("eval", "--model", "model", "lossy", "--data", "rare.jsonl", "clean.jsonl", "--json")
    output, notices = capsys.readouterr()
    rows = [row | {"source": ""} for row in json.loads(output)["sources"]]
    assert rows[0] == rows[1] != rows[2] == rows[3] and "loses some of its text: 1" in notices


def test_a_file_name_cannot_steer_the_terminal(capsys):
    save_random_model()
    Path("\x1b\x9b.txt").write_text("hello")
    for flags in ([], ["--json"]):
        call("eval", "--model", "model", "--data", "\x1b\x9b.txt", *flags)
        assert (printed := capsys.readouterr().out).isascii() and "\x1b" not in printed
    assert json.loads(printed)["results"][0]["file"] == "\x1b\x9b.txt"


def test_several_models_share_a_table_with_a_row_for_each_name_given(capsys):
    save_random_model()
    save_model(Path("other"), random_model(1000, width=32), make_tokenizer("llama2"))
    for folder, rows in (("ceval", QUESTIONS[:4]), ("cmmlu", QUESTIONS[2:])):
        Path(folder).mkdir()
        for part in (0, 1):
            write_lines(f"{folder}/{part}.jsonl", [dict(zip(COLUMNS, r, strict=True)) for r in rows[part::2]])
    Path("story.txt").write_text("hello 世界", "utf-8")
    flags = ["--model", "model", "other", "--data", "ceval", "story.txt", "cmmlu"]
    call("eval", *flags)
    table = first_table(capsys)
    call("eval", *flags, "--json")
    both = json.loads(capsys.readouterr().out)
    assert [row[:4] for row in table if row[0]] == [
        ["data", "size", "measure", "chance"],
        ["ceval", "4 questions", "accuracy", "25.0%"],
        ["story.txt", "12 bytes", "bits per byte", ""],
        ["cmmlu", "4 questions", "accuracy", "25.0%"],
    ]
    for column, model in enumerate(["model", "other"], 4):
        ceval, story, cmmlu = (evaluate(capsys, name, model=model)[-1] for name in flags[-3:])
        shares = [f"{each['accuracy']:.1%} ± {each['accuracy_stderr']:.1%}" for each in (ceval, cmmlu)]
        expected = [model, shares[0], f"{story['bits_per_byte']:.4f}", shares[1]]
        assert [row[column] for row in table if row[0]] == expected
        alone = evaluate(capsys, *flags[-3:], model=model)
        assert [row for row in both["results"] if row["model"] == model] == alone
        assert [(row["file"], row.get("questions")) for row in alone[-2:]] == [(None, 8), ("story.txt", None)]
        pooled = [row.get("accuracy") for row in both["sources"] if row["model"] == model]
        assert pooled == [ceval["accuracy"], None, cmmlu["accuracy"]]


def test_one_window_scores_all_the_models_and_questions_keep_each_ones_context(capsys):
    def report(*flags):
        call("eval", *flags, "--data", "own", "*.jsonl", "--json")
        found = json.loads(capsys.readouterr().out)
        figures = {}
        for row in found["results"]:
            figures.setdefault(row.pop("model"), {})[row["kind"]] = row
        return found["max_seq_len"], figures

    tokenizer = make_tokenizer("ours")
    for name, context in (("short", 4), ("long", 64)):  # the same weights
        save_model(Path(name), random_model(tokenizer.vocab_size, context), tokenizer)
    text = corpus()[0][:60]
    write_lines("text.jsonl", [{"text": text}])
    Path("train.txt").write_text("hello the llama")
    call("data_process", "train.txt", "--val_data", "text.jsonl", "--tokenizer", "long", "--out_dir", "own")
    write_lines("chats.jsonl", [{"prompt": text, "answer": text}])
    write_lines("pairs.jsonl", [{"prompt": text, "chosen": text, "rejected": "no"}])
    write_questions()
    capsys.readouterr()
    _, short = report("--model", "short")
    _, long = report("--model", "long")
    assert len(short["short"]) == 5
    assert all(short["short"][kind] != long["long"][kind] for kind in short["short"])
    windowed = short["short"] | {"choice": long["long"]["choice"]}
    assert report("--model", "long", "short") == (4, short | {"long": windowed})
    assert report("--model", "long", "--max_seq_len", 4) == (4, {"long": windowed})
    stretched = long["long"] | {"choice": short["short"]["choice"]}
    assert report("--model", "short", "--max_seq_len", 64) == (64, {"short": stretched})


def test_the_window_is_printed_where_it_counts(capsys):
    save_random_model(context=24)
    Path("story.txt").write_text("hello")
    write_questions()
    call("eval", "--model", "model", "--data", "story.txt")
    output, notices = capsys.readouterr()
    assert "windows of 24 tokens" in output and "context" not in notices
    call("eval", "--model", "model", "--data", "story.txt", "--max_seq_len", 2048)
    output, notices = capsys.readouterr()
    assert "windows of 2,048 tokens" in output and "model has a context of 24 tokens" in notices
    call("eval", "--model", "model", "--data", "questions.jsonl")
    assert "window" not in capsys.readouterr().out


def test_python_callers_name_one_model_as_a_string_or_a_path(capsys):
    save_random_model()
    write_questions()
    expected = evaluate(capsys, "questions.jsonl")
    for model in ("model", Path("model")):
        eval_script.main(eval_script.Settings(data=["questions.jsonl"], model=model, json=True))
        assert json.loads(capsys.readouterr().out)["results"] == expected


def test_prompts_get_what_chat_gives_with_seed_0(capsys):
    model, tokenizer = save_random_model(context=24)
    pretrained = copy.copy(tokenizer)
    pretrained.can_chat = False
    pretrained.generation = {"top_k": 2}
    save_model(Path("base/final"), model, pretrained)
    prompts = ["你好", "a | *b* </s>", "7" * 30]
    Path("prompts.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-8-sig"))
    call("eval", "--model", "base", "model", "--prompts", "prompts.txt", "--json")
    answers = json.loads(capsys.readouterr().out)["answers"]
    assert [each["prompt"] for each in answers] == prompts * 2 and "takes 32 tokens" in answers[5]["answer"]
    for each, flags in ((answers[1], ["--raw"]), (answers[4], [])):
        call("chat", "--model", each["model"], "--prompt", each["prompt"], "--seed", 0, *flags)
        assert capsys.readouterr().out == each["answer"] + "\n"
    call("eval", "--model", "model", "--prompts", "prompts.txt")
    shown = [[each["prompt"], printable(each["answer"]).strip()] for each in answers[3:]]
    assert cells(capsys.readouterr().out) == [["prompt", "model"], *shown]


def turns(*roles):
    return [{"role": role, "content": "a\nb"} for role in roles]


@pytest.mark.parametrize(
    ("record", "roles"),
    [
        ({"prompt": "a\nb"}, ["user"]),
        ({"text": "a\nb"}, ["user"]),
        ({"Instruction": "a", "input": "b", "output": "c"}, ["user"]),
        ({"question": "a", "context": "b"}, ["user"]),
        ({"system": "a\nb", "prompt": "a\nb"}, ["system", "user"]),
        ({"instruction": "a\nb", "history": [["a\nb", "a\nb"]]}, ["user", "assistant", "user"]),
        ({"messages": turns("system", "user", "assistant", "user", "assistant")}, ["system", "user"]),
        ({"prompt": turns("user"), "chosen": "c", "rejected": "d"}, ["user"]),
        ({"prompt": turns("user", "assistant", "user")}, ["user", "assistant", "user"]),
    ],
)
def test_a_records_prompt_is_built_as_in_training(record, roles):
    write_lines("prompts.jsonl", [record, {"prompt": ""}, record])
    pd.DataFrame([record] * 2).to_csv("prompts.csv", index=False)
    for name in ("prompts.jsonl", "prompts.csv"):
        assert read_prompts(Reader(), Path(name)) == [[(role, "a\nb") for role in roles]] * 2


def test_a_prompts_system_message_reaches_the_model(capsys):
    save_random_model(context=24)
    write_lines("prompts.jsonl", [{"system": "hello", "prompt": "你好"}, {"prompt": "你好"}])
    call("eval", "--model", "model", "--prompts", "prompts.jsonl", "--json")
    first, second = (each["answer"] for each in json.loads(capsys.readouterr().out)["answers"])
    call("chat", "--model", "model", "--system", "hello", "--prompt", "你好", "--seed", 0)
    assert capsys.readouterr().out == first + "\n" != second + "\n"


def test_each_line_of_prompts_is_taken_whole():
    lines = ["羊 llama " * 2000 + "?", "Spell <|endoftext|> and </s>", '{"prompt": 1}', "a\u2028b"]
    Path("prompts.txt").write_text("\n".join(lines), "utf-16")
    Path("prompts.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    for name, encoding in (("prompts.txt", "utf-16"), ("prompts.txt.gz", "utf-8")):
        assert read_prompts(Reader(Encodings(encoding)), Path(name)) == [[("user", line)] for line in lines]
    with pytest.raises(SystemExit, match="prompts.txt: .*--encoding"):
        call("eval", "--prompts", "prompts.txt")


def test_any_text_stays_text_in_a_table():
    parts = [
        *"\\`*_[]()|<>&#!~$@:.-\n a你",
        "<br>",
        "<script>",
        "&amp;",
        "http://a.b",
        "www.a.b",
        "a_b",
        "__",
    ]
    draw = random.Random(0)
    rows = [["".join(draw.choices(parts, k=6)).strip() for _ in range(3)] for _ in range(300)]
    table = markdown_table(rows)
    assert cells(table) == rows
    assert not re.search(r"://|www\.|[$@]", table)  # which the hub would turn into links and formulas


def test_skipped_prompts_are_counted(capsys):
    Path("prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    assert read_prompts(Reader(skip_bad_records=True), Path("prompts.jsonl")) == [[("user", "a")]]
    assert "prompts.jsonl: bad record: not valid JSON: 1" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["set/{}.jsonl", "set/{}/a.jsonl", "training/set/wiki.{}.jsonl"])
def test_a_training_split_is_scored_only_if_it_is_named_or_alone(layout, capsys):
    def scored(source):
        call("eval", "--model", "model", "--data", source, "--json")
        return {row["file"] for row in json.loads(capsys.readouterr().out)["results"]} - {None}

    save_random_model()
    train, *others = (layout.format(split) for split in ("train", "validation", "test"))
    folder = layout.partition("set/")[0] + "set"
    for name in (train, *others):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(name, [{"text": name}])
    Path(folder, "README.md").write_text("A data set.")
    assert scored(folder) == set(others) and scored(train) == {train}
    for name in others:
        Path(name).unlink()
    assert scored(folder) == {train}
