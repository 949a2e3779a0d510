"""Multiple-choice files in the layouts that people bring. The questions are model-written."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
import pytest
from chat_models import save_random_model
from scripts import call

from cli import UserError
from corpus.reading.reader import Reader
from inference.eval_data import read_file

QUESTIONS = [
    ("What is 3 + 4?", ["007", "1.50", "7", "None"], 2),
    ("Which is a colour? Give the answer:", ["red", "text", "a city, far away", "A"], 0),
    ("中国的首都是哪里？", ["上海", "（无）", "一条河", "北京"], 3),
    ("What is 1 + 1?", ["1", "2", "3", "4"], 1),
]
PROMPTS = [
    f"Question: {text}\nAnswer:" if text.isascii() else f"问题：{text}\n答案：" for text, *_ in QUESTIONS
]


def columns(names, choices):
    return dict(zip(names, choices, strict=True))


def numbered(prefix, choices, start):
    return {f"{prefix}{number}": choice for number, choice in enumerate(choices, start)}


LAYOUTS = {
    "C-Eval": lambda q, c, a: {"id": 0, "Question": q, **columns("ABCD", c), "Answer": "ABCD"[a]},
    "Chinese names": lambda q, c, a: {"题目": q, **columns("ABCD", c), "答案": "ＡＢＣＤ"[a]},
    "MMLU": lambda q, c, a: {"question": q, "choices": c, "answer": a},
    "counted from 1": lambda q, c, a: {"question": q, "choices": c, "answer": a + 1.0},
    "the choice's text": lambda q, c, a: {"question": q, "options": c, "answer": c[a]},
    "ARC": lambda q, c, a: {
        "question": q,
        "choices": {"text": c, "label": list("1234" if a % 2 else "ABCD")},
        "answerKey": ("1234" if a % 2 else "ABCD")[a],
    },
    "a mapping": lambda q, c, a: {"question": q, "options": columns("DCBA", c), "answer_idx": "DCBA"[a]},
    "labelled items": lambda q, c, a: {
        "stem": q,
        "choices": [{"text": text, "label": label} for label, text in columns("ABCD", c).items()],
        "answerKey": "ABCD"[a],
    },
    "AGIEval": lambda q, c, a: {
        "passage": None,
        "question": q,
        "options": [f"({label}){text}" for label, text in columns("ABCD", c).items()],
        "label": "ABCD"[a],
        "answer": None,
    },
    "PIQA": lambda q, c, a: {"goal": q, **numbered("sol", c, 1), "label": a},
    "numbered columns": lambda q, c, a: {"question": q, **numbered("option ", c, 1), "answer": str(a + 1)},
    "lettered columns": lambda q, c, a: {
        "question": q,
        **columns([f"option_{letter}" for letter in "abcd"], c),
        "correct_answer": f"({'ABCD'[a]})",
    },
    "typed names": lambda q, c, a: {
        "Question": q,
        **columns([f"Option {letter}" for letter in "ABCD"], c),
        "Correct Answer": "ABCD"[a],
    },
    "punctuated names": lambda q, c, a: {"Query": q, **columns(["(A)", "B.", "C)", "D:"], c), "gold": a},
    "选项A": lambda q, c, a: {"题干": q, **columns([f"选项{x}" for x in "ABCD"], c), "答案": "ABCD"[a]},
    "A选项": lambda q, c, a: {"题干": q, **columns([f"{x}选项" for x in "ABCD"], c), "参考答案": "ABCD"[a]},
    "letter and text": lambda q, c, a: {
        "question": q,
        **columns("ABCD", c),
        "answer": f"{'ABCD'[a]}. {c[a]}",
    },
    "number and text": lambda q, c, a: {"question": q, "choices": c, "answer": f"{a + 1}. {c[a]}"},
    "two answer fields": lambda q, c, a: {"question": q, "options": c, "answer": c[a], "answer_idx": a},
    "shuffled letters": lambda q, c, a: {
        "question": q,
        "options": [f"{label}. {text}" for label, text in columns("CADB", c).items()],
        "answer": "CADB"[a],
    },
    "shuffled numbers": lambda q, c, a: {
        "question": q,
        "options": [f"{label}. {text}" for label, text in columns("3142", c).items()],
        "answer": int("3142"[a]),
    },
    "a whole prompt": lambda q, c, a: {"query": f"Question: {q}\nAnswer:", "choices": c, "gold": a},
}


def read(path, reader=None):
    file = read_file(reader or Reader(), Path(path))
    assert file.kind == "choice"
    return [(prompt, choices, choices.index(answer)) for prompt, choices, answer in file.records]


def read_records(records, reader=None):
    Path("q.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return read("q.jsonl", reader)


EXPECTED = [
    (prompt, choices, answer) for prompt, (_, choices, answer) in zip(PROMPTS, QUESTIONS, strict=True)
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_questions_in_every_container(layout):
    records = [LAYOUTS[layout](*question) for question in QUESTIONS]
    pd.DataFrame(records).to_csv("q.csv")
    pd.DataFrame(records).to_parquet("q.parquet")
    reader = Reader()
    assert read_records(records, reader) == read("q.csv") == read("q.parquet") == EXPECTED
    assert reader.summary() == []  # the file itself decided, and every field was used


def test_tables_as_people_save_them():
    rows = [[text, *choices, f" {'abcd'[answer]}"] for text, choices, answer in QUESTIONS]
    pd.DataFrame(rows).to_csv("mmlu.csv", index=False, header=False)
    with open("typed.csv", "w", encoding="utf-8-sig", newline="") as file:
        header = ["QUESTION", "A", "B", "C", "D", "ANSWER"]
        csv.writer(file, delimiter=";").writerows([["Exam"], [], header, *rows, []])
    arrays = pd.DataFrame(QUESTIONS, columns=["question", "choices", "answer"])
    arrays.to_parquet("q.parquet")
    pd.read_parquet("q.parquet").to_csv("numpy.csv")  # prints ['a' 'b'], with no commas
    assert read("mmlu.csv") == read("typed.csv") == read("numpy.csv") == EXPECTED


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"article": "P.", "question": "Q?", "options": ["x", "y"]}, "P.\nQuestion: Q?\nAnswer:"),
        ({"dialogue": ["P.", "R."], "question": "Q?", "A": "x", "B": "y"}, "P.\nR.\nQuestion: Q?\nAnswer:"),
        ({"context": "文。", "query": "问？", "A": "x", "B": "y"}, "文。\n问题：问？\n答案："),
        ({"query": "P.\nQuestion: Q?\n", "choices": ["x", "y"]}, "P.\nQuestion: Q?\nAnswer:"),
        ({"question": {"stem": "Q?", "choices": ["A. x", "B. y"]}}, "Question: Q?\nAnswer:"),
        ({"ctx_a": "He", "ctx": "He says", "endings": ["x", "y"]}, "He says"),
        ({"startphrase": "He says", "ending0": "x", "ending1": "y"}, "He says"),
    ],
)
def test_a_passage_precedes_the_question_or_is_continued(fields, prompt):
    assert read_records([fields | {"label": "B"}]) == [(prompt, ["x", "y"], 1)]


def test_numbers_are_read_as_the_whole_file_means_them_or_refused():
    draw, outcomes = random.Random(0), set()
    ways = [lambda c, a: str(a), lambda c, a: str(a + 1), lambda c, a: c[a]]
    for _ in range(200):
        rows = [
            (list(map(str, draw.sample(range(6), 4))), draw.randrange(4)) for _ in range(draw.randint(1, 9))
        ]
        way = draw.choice(ways)
        answers = [way(*row) for row in rows]
        records = [{"question": "?", **columns("ABCD", c), "answer": way(c, a)} for c, a in rows]
        meanings = set()
        for other in ways:
            spelled = [[other(choices, index) for index in range(4)] for choices, _ in rows]
            if all(map(list.__contains__, spelled, answers)):
                meanings.add(tuple(map(list.index, spelled, answers)))
        outcomes.add(len(meanings) == 1)
        if len(meanings) == 1:
            assert [answer for *_, answer in read_records(records)] == [answer for _, answer in rows]
        else:
            with pytest.raises(UserError, match="ambiguous.*with a letter"):
                read_records(records)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("fields", "both"),
    [
        ({"choices": list("xyz"), "answer": 1}, "'y' as an index from 0, or 'x' as an index from 1"),
        ({"sol1": "x", "sol2": "y", "label": 1}, "'y' as an index from 0, or 'x' as an index from 1"),
        ({"choices": [4, 3, 2, 1], "answer": 4}, "'1' as an index from 1, or '4' as a choice's text"),
        ({"A": "B", "B": "A", "answer": "A"}, "'B' as a label, or 'A' as a choice's text"),
        ({"A": "x", "B": "y", "answer": "B. x"}, "or two .found 'B. x'"),
        ({"A": "x", "B": "y", "answer": "A", "correct answer": "B"}, "or two .found 'A and B'"),
        ({"A": "B. x", "B": "A. y", "answer": "A"}, "two labels .found 'B. x' under 'a'"),
    ],
)
def test_two_readings_are_refused_and_both_are_named(fields, both):
    with pytest.raises(UserError, match=f"line 1: .*{both}"):
        read_records([{"question": "Which?"} | fields])


@pytest.mark.parametrize(
    ("fields", "choices", "index"),
    [
        ({"options": ["1. hay", "2. oats", "3. rye"], "answer": 2}, ["hay", "oats", "rye"], 1),
        ({"option1": "hay", "option2": "oats", "option3": "rye", "answer": 2}, ["hay", "oats", "rye"], 1),
        ({"options": ["A. hay", "C. oats", "D. rye"], "answer": "C"}, ["A. hay", "C. oats", "D. rye"], 1),
        ({"A": "B. cereus", "B": "E. coli", "answer": "B"}, ["B. cereus", "E. coli"], 1),
        ({"options": ["1.5", "2.5"], "answer": "A"}, ["1.5", "2.5"], 0),
    ],
)
def test_a_choices_own_label_decides(fields, choices, index):
    assert read_records([{"question": "Which?"} | fields])[0][1:] == (choices, index)


def test_most_answers_do_not_outvote_the_rest():
    def records(*answers):
        return [{"question": "?", "choices": list("wxyz"), "answer": answer} for answer in answers]

    skipping = Reader(skip_bad_records=True)
    with pytest.raises(UserError, match="line 4: .*an index from 1, where .* an index from 0"):
        read_records(records(0, 0, "C", 4, 3), skipping)
    assert [answer for *_, answer in read_records(records(0, "C", 9, 3), skipping)] == [0, 2, 3]


def test_a_pick_is_right_if_it_has_the_answers_text(capsys):
    save_random_model()
    Path("q.csv").write_text("question,A,B,answer\nWhat hums?,an alpaca,an alpaca,B\n")
    call("eval", "--model", "model", "--data", "q.csv", "--json")
    [result] = json.loads(capsys.readouterr().out)["results"]
    assert (result["picks"], result["accuracy"], result["accuracy_norm"], result["chance"]) == ([0], 1, 1, 1)


def test_show_prints_what_is_scored_and_needs_no_model(capsys):
    Path("q.csv").write_text("question,A,B,answer\nWhat hums?,A. a trout,B. an alpaca,B\nWhy?,x,y,A\n")
    call("eval", "--data", "q.csv", "--show", 1)
    assert capsys.readouterr().out.splitlines() == [
        "q.csv, question 1 of 2",
        "  prompt  'Question: What hums?\\nAnswer:'",
        "          ' a trout'",
        "  answer  ' an alpaca'",
    ]


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("id,title,text,url,year,label\n1,a,hello,b,1,A\n", "text"),
        ("n,field,author,prompt,answer,mark\n1,zoo,me,What hums?,An alpaca.,A\n", "chat"),
        ("n,field,author,instruction,output,mark\n1,zoo,me,What hums?,An alpaca.,A\n", "chat"),
        ("question,answer\nWhich vitamin?,A\nDo llamas hum?,Yes.\nWhy?,To call.\n", "chat"),
        ("question,answer\nWhat is 2 + 2?,4\n", "chat"),
        ("question,answer,options\nWhy?,Because.,\n", "chat"),
        ("prompt,chosen,rejected\nWhich vitamin?,A,B\n", "pair"),
    ],
)
def test_a_header_decides_what_a_table_holds(content, kind):
    Path("other.csv").write_text(content)
    assert read_file(Reader(), Path("other.csv")).kind == kind


ASKED = {"question": "What hums?"}
INLINE = {"input": "What hums?\n(A) a trout\n(B) an alpaca", "target": "(B)"}
UNKNOWN_LAYOUTS = [
    ("ids.csv", "7,What hums?,a trout,an alpaca,a fern,B\n8,What swims?,a trout,an alpaca,a fern,A"),
    ("ids.csv", "zoo-07,An alpaca,swims,hums,flies,B"),
    ("subjects.csv", "farm animals,What hums?,a trout,an alpaca,a fern,B"),
    ("three.csv", "What hums?,a trout,an alpaca,a fern,B"),
    ("header.csv", "ask,w,x,y,z,answer\nWhy?,w,x,y,z,A"),
    ("columns.csv", "question,first,second,answer\nWhat hums?,a trout,an alpaca,B"),
    ("lines.txt", ASKED | {"options": ["a trout", "an alpaca"], "answer": 1}),
    ("table.txt", "question\tA\tB\tanswer\nWhat hums?\ta trout\tan alpaca\tB"),
    ("exam.txt", "What hums?\nA. a trout\nB. an alpaca\nANSWER: B"),
    ("spellings.jsonl", ASKED | {"answers": ["alpaca", "an alpaca"], "answer": "alpaca"}),
    ("scores.jsonl", {"input": "What hums?", "target_scores": {"trout": 0, "alpaca": 1}, "target": "alpaca"}),
    ("closed.jsonl", {"passage": "Alpacas hum.", "question": "do alpacas hum", "answer": True}),
    ("blank.jsonl", {"sentence": "The _ hums.", "option1": "trout", "option2": "alpaca", "answer": "2"}),
    ("list.jsonl", ASKED | {"alternatives": ["a trout", "an alpaca"], "answer": 1}),
    ("wrong.jsonl", ASKED | {"distractor1": "a trout", "correct_answer": "an alpaca"}),
    ("joined.jsonl", ASKED | {"options": "a ) trout , b ) alpaca", "correct": "b"}),
    ("inline.jsonl", INLINE | {"target": "an alpaca"}),
    ("wrapped.json", {"name": "zoo", "examples": [INLINE, INLINE]}),
    ("nested.json", [[["Alpacas hum."], [ASKED | {"choice": ["trout", "alpaca"], "answer": "alpaca"}], "1"]]),
]


@pytest.mark.parametrize(("name", "content"), UNKNOWN_LAYOUTS, ids=[name for name, _ in UNKNOWN_LAYOUTS])
def test_what_only_looks_like_questions_is_refused_with_the_layout_that_is_read(name, content):
    Path(name).write_text((content if isinstance(content, str) else json.dumps(content)) + "\n")
    with pytest.raises(SystemExit, match=f"{name}.*question, A, B, C, D and answer.*lm-eval"):
        call("eval", "--data", name)


def test_flags_can_say_that_such_a_file_is_text_or_chats():
    Path("exam.txt").write_text("What hums?\nA. a trout\nB. an alpaca\nANSWER: B\n")
    Path("closed.csv").write_text("question,answer\nDo alpacas hum?,yes\n")
    assert read_file(Reader(text_field="text"), Path("exam.txt")).kind == "text"
    assert read_file(Reader(answer_field="answer"), Path("closed.csv")).kind == "chat"


def test_unused_text_is_named_once_for_all_models(capsys):
    save_random_model()
    Path("q.csv").write_text("question,A,B,answer,hint\nq,x,y,A,Think.\n")
    call("eval", "--model", "model", "./model", "--data", "q.csv")
    assert capsys.readouterr().err == "q.csv: fields not used ('hint'): 1\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,question,A,B,C,D\n0,q,a,b,c,d\n", "line 2: no answer"),
        ("question,A,B,C,D,answer\nq,a,b,c,d,1\n", "line 2: the answer is ambiguous"),
        ("question,A,B,C,D,answer\nq,w,x,y,z,A\nq,w,x,y,z,E\n", "line 3: the answer names no choice"),
        ("goal,sol1,sol2,label\nq,x,y,-1\n", "line 2: the answer names no choice"),
        ("question,A,B,C,D,answer\nq,a,,c,d,A\n", "line 2: a choice is missing"),
        ("question,choices,answer\nq,x|y,0\n", r"line 2: a field is not a list \(found 'x\|y'"),
        ("question,A,B,C,D,answer\n", "nothing to score"),
        ("q,text,x,y,z,A,7\nq,w,x,y,z,A,8\n", "no header"),
        ("", "nothing to score"),
    ],
)
def test_bad_questions_are_refused_with_their_place(content, message):
    Path("bad.csv").write_text(content)
    with pytest.raises(SystemExit, match=f"bad.csv.*{message}"):
        call("eval", "--model", "model", "--data", "bad.csv")
