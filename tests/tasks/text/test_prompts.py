import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_mpi import UsageError
from ppo_mpi.config.options import Config
from ppo_mpi.tasks.text.prompts import read_prompts

TEXTS = ["Well, it was; fine", 'She said "да"', "这部电影"]


def read(name, content, column=None, form=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(name, Config(prompt_column=column, prompt_format=form, text_rules=2))


def texts(*arguments, **keywords):
    return [prompt.text for prompt in read(*arguments, **keywords)]


FILES = [
    ("p.txt", 'Well, it was; fine  \n\n \t\nShe said "да"\n这部电影'),
    ("p.csv", 'prompt\nWell, it was; fine\n"She said ""да"""\n\n这部电影\n'),
    ("p.csv", 'id,Prompt\n1,"Well, it was; fine"\n,\n2, "She said ""да"""\n3,这部电影,\n'),
    ("p.csv", 'text ;id\n"Well, it was; fine";1\nShe said "да";2\ntext;id\n这部电影;3\n'),
    ("p.CSV", 'sep=|\nid|prompt\n1|Well, it was; fine\n2|She said "да"\n3|这部电影\n'),
    ("p.tsv", '\t\n\nid\tprompt\n1\tWell, it was; fine\n2\tShe said "да"\n3\t这部电影\n'),
    ("p.jsonl", "\n\n".join(json.dumps({"id": 1, "prompt": text}) for text in TEXTS)),
    ("p.jsonl", "\n".join(json.dumps(text, ensure_ascii=False) for text in TEXTS)),
    ("p.txt", "\n".join(json.dumps({"question": text}) for text in TEXTS)),
    ("p.json", json.dumps([{"text": text} for text in TEXTS], indent=1)),
    ("p.json", json.dumps({"data": [{"text": text} for text in TEXTS]})),
    ("p.tsv", "```tsv\nprompt\tid\n" + "".join(f"{text}\t1\n" for text in TEXTS) + "```\n"),
    ("p.yaml", "# Mine\n" + "".join(f"- prompt: {text}\n  answer: 1\n" for text in TEXTS)),
    ("p.yml", "prompts:\n" + "".join(f"  - {text}\n" for text in TEXTS)),
    ("p.yml", "".join(f"---\nquestion: {text}\n" for text in TEXTS)),
    ("p.txt", 'question\tanswer\n"Well, it was; fine"\t1\n"She said ""да"""\t2\n这部电影\t3\n'),
    ("p.txt", 'prompt\n"Well, it was; fine"\n"She said ""да"""\n这部电影\n'),
    ("p.txt", 'id,prompt\n1,"Well, it was; fine"\n2,She said "да"\n3,这部电影\n'),
]


@pytest.mark.parametrize(("name", "content"), FILES)
def test_every_layout_gives_the_same_prompts_in_every_encoding(name, content):
    for encoding, line_end in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r"):
        assert texts(name, content.replace("\n", line_end).encode(encoding)) == TEXTS


@pytest.mark.parametrize(
    "top", ["Prompts\n\nid;prompt", "Prompts;\n;\nid;prompt", "My export, May\nid;prompt"]
)
def test_a_title_above_the_header_is_skipped(top):
    assert texts("p.csv", top + "\n1;a\n2;b") == ["a", "b"]


def test_a_prompt_knows_the_line_that_it_starts_on():
    found = read("p.csv", '\nid,prompt\n\n1,"two\nlines"\n2,next\n')
    assert [p[:2] for p in found] == [("p.csv, line 4", "two\nlines"), ("p.csv, line 6", "next")]
    assert [p.place[-1] for p in read("p.txt", "a\u2028b\fc\n\nd")] == ["1", "3"]
    assert [p.place[-1] for p in read("p.json", '\n[\n"a",\n\n"b"]')] == ["3", "5"]


def test_prompt_column_picks_a_column_or_a_key():
    assert texts("p.csv", "prompt;Frage\na;b\n", "frage") == ["b"]
    assert texts("p.txt", "prompt\tFrage\na\tb\n", "Frage") == ["b"]
    assert texts("p.jsonl", '{"prompt": "a", "Frage": "b"}', "Frage") == ["b"]


def test_one_column_with_no_header_keeps_its_first_row():
    assert texts("p.csv", 'One, two\n"Three"\nFour') == ["One, two", "Three", "Four"]


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
@pytest.mark.parametrize(
    "prompts",
    [
        ["first", "question", "an, input"],
        ["Say hi", "Use in a sentence: answer, question, reply"],
        ["Use in a sentence: answer, question, reply", "Rank: red, green, blue", "Add 1, 2, 3"],
        ["Say hi", "Say bye", "input,output"],
        ["Use these:answer,question,reply", "Add 1,2", "Add 3,4"],
        ["a" * 200_000],
    ],
    ids=lambda prompts: prompts[-1][:20],
)
def test_every_row_under_a_header_of_one_column_is_a_prompt(prompts, gap):
    assert texts("p.csv", gap.join(["prompt", *prompts])) == prompts


def test_lines_of_text_that_hold_a_columns_name_are_all_prompts():
    lines = ["Read this, text", "Say: answer, question, reply", "text", '"Hi, there"', "a\tb"]
    assert texts("p.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize("name", ["p.tsv", "p.txt"])
@pytest.mark.parametrize(
    "prompts",
    [
        ['"Open only', "plain", 'It is 5"'],
        ['"To be" is by whom?', '"Whole"'],
        ['"Never closed', "b"],
    ],
    ids=lambda prompts: prompts[0],
)
def test_between_tabs_that_no_spreadsheet_wrote_a_quote_is_text(name, prompts):
    found = read(name, "question\tanswer\n" + "".join(f"{text}\t7\n" for text in prompts))
    assert [(p.text, p.columns["answer"]) for p in found] == [(text, "7") for text in prompts]


def test_a_spreadsheets_cell_of_two_lines_is_one_prompt():
    assert texts("p.txt", 'question\tanswer\n"two\nlines"\t1\nnext\t2') == ["two\nlines", "next"]


@pytest.mark.parametrize("rows", [1, 3, 400])
def test_a_table_in_windows_1252_is_read_as_typed(rows):
    prompts = [f"Le café n°{n} coûte 3€… é€€?" for n in range(rows)]
    table = "prompt;prix\r\n" + "".join(f"{text};€\r\n" for text in prompts)
    assert texts("p.csv", table.encode("cp1252")) == prompts


def test_a_conversation_keeps_its_messages_and_is_known_by_the_last():
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    for record in {"messages": messages}, {"prompt": messages}, messages:
        assert [p[1:3] for p in read("p.jsonl", json.dumps(record))] == [("b", messages)]
        assert len(read("p.jsonl", f"{json.dumps(record)}\n" * 2)) == 2


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


ASKED = turns(("system", "s"), ("user", "q"))
ANSWERED = ASKED + turns(("assistant", "a"))
SHAREGPT = turns(("system", "s"), ("human", "q"), ("gpt", "a"), keys=("from", "value"))
IN_PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in ANSWERED]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": ANSWERED},
        {"conversations": SHAREGPT},
        {"conversation": IN_PARTS},
        {"system": "s", "messages": ANSWERED[1:]},
        {"messages": json.dumps(ANSWERED)},
        SHAREGPT,
    ],
)
def test_the_reply_that_ends_a_conversation_is_its_reference(record):
    (prompt,) = read("p.jsonl", json.dumps(record))
    assert (prompt.text, prompt.messages, prompt.columns["reference"]) == ("q", ASKED, "a")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"instruction": "Add.", "input": "1 2", "output": "3", "text": "Add.\n\n1 2 3"},
            "Add.\n\n1 2",
        ),
        ({"instruction": "Count.", "input": "", "output": "1"}, "Count."),
        ({"instruction": "Who?", "context": "Al ran.", "response": "Al"}, "Who?\n\nAl ran."),
        ({"context": "Al ran.", "question": "Who?", "answers": ["Al"]}, "Al ran.\n\nWho?"),
        ({"input": "1+2", "output": "3", "text": "1+2=3"}, "1+2"),
        ({"problem": "1+2", "solution": "3"}, "1+2"),
        ({"prompt": "Sort.", "input": "3 1", "chosen": "x"}, "Sort."),
    ],
)
def test_a_task_is_joined_with_its_material_and_never_with_its_answer(record, expected):
    (prompt,) = read("p.jsonl", json.dumps(record))
    assert (prompt.text, prompt.columns) == (expected, record)


def test_a_system_column_opens_the_conversation_unless_a_column_is_named():
    table = "system_prompt,question,context\ns,q,"
    assert read("p.csv", table)[0].messages == ASKED
    assert read("p.csv", table + "c", "question")[0][1:3] == ("q", None)


@pytest.mark.parametrize(
    ("record", "doubt"),
    [
        ({"question": "A bad one?", "choices": ["a", "b"], "answer": 0}, "not see 'choices'"),
        ({"question": "Which?", "A": "x", "B": "y", "C": "z"}, "not see 'a', 'b', 'c'"),
        (
            {"question": "Which?", "Option 1": "x", "Option 2": "y"},
            "not see 'option_1', 'option_2'",
        ),
        ({"prompt": "Who?", "context": "Al ran."}, "not see 'context'"),
        ({"question": "Who?", "context": ["Al ran."]}, "not see 'context'"),
        ({"text": "### Human: q### Assistant: a"}, "holds a reply too"),
    ],
)
def test_a_row_of_which_the_model_would_miss_a_part_is_refused(record, doubt):
    with pytest.raises(UsageError, match=f"p.jsonl, line 1: .*{doubt}.*prompt_column"):
        read("p.jsonl", json.dumps(record))
    key = next(iter(record))
    assert texts("p.jsonl", json.dumps(record), key) == [record[key]]


def test_choices_that_the_prompt_lists_are_not_missed():
    record = {
        "question": "Red (x) or blue?",
        "choices": {"text": ["Red (x)", "blue"], "label": [1, 2]},
    }
    assert texts("p.jsonl", json.dumps(record)) == ["Red (x) or blue?"]


@pytest.mark.parametrize(
    "choices", [["x", 2], {"A": "x", "B": 2}, {"text": ["x", "2"], "label": ["A", "B"]}]
)
def test_prompt_format_puts_the_columns_where_it_says(choices):
    record = json.dumps({"Question": "Which?", "choices": choices, "answer": "A"})
    assert texts("p.jsonl", record, form=r"{question}\n{choices} {{}}") == ["Which?\nA. x\nB. 2 {}"]
    assert texts("p.csv", "Frage;n\nWas;2", form="{Frage} {n}") == ["Was 2"]
    assert texts("p.txt", "Why?", form="Q: {prompt}") == ["Q: Why?"]
    with pytest.raises(UsageError, match=r"line 1: prompt_format asks .*'options'"):
        read("p.jsonl", record, form="{options}")


@pytest.mark.parametrize("name", ["p.parquet", "train-00000"])
def test_parquet_keeps_its_types_and_counts_rows(name):
    import pyarrow.parquet

    records = [{"messages": ANSWERED, "answer": [1, 2]}, {"messages": ASKED, "answer": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name)
    found = [(p.place, p.messages, p.columns["answer"]) for p in read_prompts(name, Config())]
    assert found == [(f"{name}, row 1", ASKED, [1, 2]), (f"{name}, row 2", ASKED, None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: this is not"),
        ("p.jsonl", '{"prompt": "a"}\n{"promt": "b"}', "line 2: found 'promt'.*`prompt_column`"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": null}', "line 2: the prompt is null"),
        ("p.jsonl", '{"prompt": " "}', "line 1: the prompt is"),
        ("p.jsonl", '"a"\n"\\ud83d"', "line 2: it holds a NUL or half a character"),
        ("p.jsonl", "[" * 100_000, "line 1: this is not JSON"),
        ("p.jsonl", '[{"role": "assistant", "content": "a"}]', "line 1: .*no message to answer"),
        ("p.jsonl", '[{"role": "user", "content": [{"type": "image"}]}]', "content that is text"),
        (
            "p.csv",
            "messages\n[{'role': 'user', 'content': 'a'}]",
            "line 2: .*cannot be read as JSON",
        ),
        ("p.csv", "prompt,answer,answer\na,b,c", "line 1: two columns are called 'answer'"),
        ("p.parquet", "prompt\na", "is not readable Parquet"),
        ("p.csv", "id,Frage\n1,a\n", "line 1: found 'id', 'Frage'.*`prompt_column`"),
        ("p.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: it has 3 cells"),
        ("p.csv", "id,prompt\n1,a\n2,\n", "line 3: its 'prompt' is empty"),
        ("p.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: its quotes do not pair up"),
        ("p.txt", "1+1\t2\n2+2\t4", "line 1: found '1.1', '2'.*If this is no header, add one"),
        ("p.csv", "Frage\nWas ist das?", "line 1: 'Frage' could be a header or a prompt"),
        ("p.tsv", 'prompt\n"a\nb"', "line 2: .*one prompt or several"),
        ("p.yaml", "- a\n- b: c: d", "line 2: this is not plain YAML"),
        ("p.yaml", "- !!python/name:math.pi", "not plain YAML"),
        ("p.yaml", "one\ntwo", "YAML with no list"),
        ("p.yaml", "- a\n- Say: b", "record 2: found 'Say'"),
        ("p.xlsx", "PK", "Save it as CSV"),
        ("p.txt", "这部电影很好看\n".encode("gbk"), "Save the file as UTF-8"),
        ("p.txt", "Этот фильм был\n".encode("cp1251"), "Save the file as UTF-8"),
        ("p.csv", "prompt\nThe movie was\0\nNext\n", "line 2: .*NUL"),
        ("p.txt", "\n \n", "holds no prompts"),
        ("p.csv", "prompt\n", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_refused_with_its_line(name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(name, content)


@given(
    st.lists(st.text('ab ,;"|\t\né', min_size=1).map(lambda t: f"<{t}>"), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([["prompt"], ["id", "prompt"]]),
)
def test_what_the_csv_module_writes_is_read_back(prompts, delimiter, header):
    file = io.StringIO()
    rows = [header, *(["7", prompt][-len(header) :] for prompt in prompts)]
    csv.writer(file, delimiter=delimiter).writerows(rows)
    assert texts("p.csv", file.getvalue()) == prompts
