import json
from pathlib import Path

import pytest

from cli import UserError
from corpus.reading.reader import Reader

ONE = [("user", "问"), ("assistant", "答")]
TWO = [*ONE, ("user", "q"), ("assistant", "a")]


def read(kind, record):
    path, reader = Path("records.json"), Reader()
    path.write_text(json.dumps([record]))
    return [
        item if kind == "documents" else item[0] for _, item in getattr(reader, kind)(path)
    ], reader.counts


def turns(messages):
    return [{"role": role, "content": content} for role, content in messages]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": " a\n", "url": "u", "title": "t"}, [" a\n"]),
        ({"text": "<s>一</s> <s>二</s>"}, ["一", "二"]),
        ({"text": "<|im_start|>一<|im_end|> <|im_start|>二<|im_end|>"}, ["一", "二"]),
        ({"text": "HTML's <s>strike</s> tag"}, ["HTML's <s>strike</s> tag"]),
        ({"completion": "维基", "source": "wikipedia"}, ["维基"]),
        ({"id": 1, "title": "题", "content": "文", "dataType": "百科"}, ["题\n文"]),
        ({"title": "题", "summary": None, "sections": [{"title": "节", "content": "文"}]}, ["题\n节\n文"]),
        ({"title": "题", "summary": "要", "sections": []}, ["题\n要"]),
        ({"story": "Once", "instruction": {"words": ["a"]}, "summary": "s"}, ["Once"]),
        ({"prompt": "问", "completion": "答"}, ["问\n答"]),
        ({"messages": turns(ONE)}, ["问\n答"]),
        ("a bare string", ["a bare string"]),
        ({"text": None}, []),
    ],
)
def test_document_shapes(record, expected):
    assert read("documents", record)[0] == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "问", "output": "答"}, ONE),
        ({"instruction": "问", "input": None, "output": "答", "text": "a rendered copy"}, ONE),
        ({"instruction": "i", "input": "j", "output": 42}, [("user", "i\nj"), ("assistant", "42")]),
        (
            {"instruction": "q", "output": "a", "system": "s", "history": [["问", "答"]]},
            [("system", "s"), *TWO],
        ),
        ({"instruction": "Human: 问\nAssistant:答\nHuman: q\nAssistant:", "input": "", "output": "a"}, TWO),
        ({"instruction": "Human: 问 Assistant:", "output": "答"}, ONE),
        ({"instruction": "Human: a word", "output": "a"}, [("user", "Human: a word"), ("assistant", "a")]),
        ({"instruction": "i", "context": "c", "response": "r"}, [("user", "i\nc"), ("assistant", "r")]),
        ({"input": "问", "target": "答", "kind": "k"}, ONE),
        ({"prompt": "问", "answer": "答"}, ONE),
        ({"prompt": "问", "response": "答"}, ONE),
        ({"prompt": "问", "completion": "答"}, ONE),
        ({"question": "问", "answer": "答"}, ONE),
        ({"conversations": [{"from": "human", "value": "问"}, {"From": "GPT", "Value": "答"}]}, ONE),
        ({"messages": [{"from": "human", "value": "问"}, {"from": "assistant", "value": "答"}]}, ONE),
        ({"messages": turns([("system", "s"), *TWO])}, [("system", "s"), *TWO]),
        ({"conversations": turns(TWO)}, TWO),
        ({"conversation": turns(TWO)}, TWO),
        ({"messages": turns([("user", [{"type": "text", "text": "问"}]), ("assistant", ["答"])])}, ONE),
        ({"conversation": [{"human": "问", "assistant": "答"}, {"human": "q", "assistant": "a"}]}, TWO),
        ({"data": ["问：问", "答：答", "问：q", "答：a"]}, TWO),
        ({"messages": None, "prompt": "问", "answer": "答"}, ONE),
    ],
)
def test_conversation_shapes(record, expected):
    assert read("conversations", record) == ([expected], {})


@pytest.mark.parametrize(
    ("messages", "expected", "reason"),
    [
        (turns([("assistant", "hello"), *ONE]), ONE, "opening assistant turn removed"),
        (turns([("user", "a"), *ONE]), [("user", "a\n问"), ONE[1]], "joined"),
        (turns([*ONE, ("user", "more?")]), ONE, "ended early at a prompt with no answer"),
        (turns([*ONE, ("user", "q"), ("assistant", " ")]), ONE, "ended early at an empty answer"),
        (turns([*ONE, ("system", "s"), *ONE]), ONE, "ended early at a system turn"),
        (turns([*ONE, ONE[0], ("function_call", "{}"), ("observation", "7"), ONE[1]]), ONE, "tool call"),
        ([*turns(TWO[:3]), {"role": "assistant", "tool_calls": [{"id": "1"}]}], ONE, "tool call"),
        (turns([("user", [{"type": "image_url"}, {"text": "what?"}]), ONE[1]]), None, "an image"),
        (turns([ONE[0], ("assistant", None)]), None, "dropped: an empty answer"),
        (turns([("user", ""), ONE[1]]), None, "dropped: an empty prompt"),
        ([], None, "dropped"),
    ],
)
def test_odd_conversations_are_mended_or_dropped_and_counted(messages, expected, reason):
    found, counts = read("conversations", {"messages": messages})
    assert found == ([expected] if expected else [])
    assert counts.total() == 1 and reason in next(iter(counts))


def test_an_unknown_shape_lists_its_fields():
    with pytest.raises(UserError, match="record 1: not a known kind of conversation .fields found: ask, say"):
        read("conversations", {"ask": "q", "say": "a"})
