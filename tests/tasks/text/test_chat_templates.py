import pytest
from tokenizers.processors import TemplateProcessing

from ppo_mpi.config.options import Config
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.prompts import Prompt, read_prompts
from ppo_mpi.tasks.text.tokens import ChatTemplate, encode_prompts
from tests.support.text import CHAT, tiny_tokenizer, write_records

MARKED = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<turn>system\nj<over>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<over>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SYSTEM, ASKED, OPENED = "<s><turn>system\nj<over>\n", "<turn>user\na<over>\n", "<turn>assistant\n"


def tokenizer_of(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<turn>", "<over>"]})
    starts = TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = starts
    return tokenizer


def encoded(prompt, template, chat_template=True):
    config = Config(chat_template=chat_template, text_rules=2)
    return encode_prompts([prompt], tokenizer_of(template), config, None, Pulse())[0]


@pytest.mark.parametrize(
    ("template", "text", "read"),
    [
        (MARKED, "a", SYSTEM + ASKED + OPENED),
        (MARKED, "<s>a", SYSTEM + ASKED + OPENED),
        (MARKED, SYSTEM + ASKED + OPENED, SYSTEM + ASKED + OPENED),
        (MARKED, SYSTEM + ASKED + OPENED.strip(), SYSTEM + ASKED + OPENED),
        (MARKED, SYSTEM + ASKED, SYSTEM + ASKED + OPENED),
        (MARKED, ASKED + OPENED + "good", "<s>" + ASKED + OPENED + "good"),
        (MARKED, "j" + ASKED + OPENED, "<s>j" + ASKED + OPENED),
        (CHAT, "user a assistant", "user a assistant"),
        (CHAT, "user a", "user user a assistant"),
        (CHAT, "a assistant", "user a assistant assistant"),
    ],
)
def test_the_model_reads_the_template_once(template, text, read):
    expected = tokenizer_of(template).encode(read, add_special_tokens=False)
    found = encoded(Prompt("", text), template)
    assert (found.as_read, found.tokens.tolist()) == (read, expected)


@pytest.mark.parametrize("text", ["a", "<s>a"])
def test_the_start_token_is_there_once(text):
    assert encoded(Prompt("", text), MARKED, chat_template=False).tokens.tolist() == [16, 6]


def test_a_reward_model_reads_the_template_once():
    chat, whole = ChatTemplate(tokenizer_of(MARKED), None), SYSTEM + ASKED + OPENED
    for text in "a", whole:
        assert chat.answered(Prompt("", text), "good") == whole + "good<over>\n"


def test_an_assistants_last_turn_under_prompt_is_continued():
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (prompt,) = read_prompts(write_records("p.jsonl", [{"prompt": turns}]), Config(text_rules=2))
    assert encoded(prompt, MARKED).as_read == SYSTEM + ASKED + OPENED + "b"
    assert ChatTemplate(tokenizer_of(MARKED), None).answered(prompt, " c").endswith("b c<over>\n")
