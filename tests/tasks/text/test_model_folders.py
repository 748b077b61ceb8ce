import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ppo_mpi import UsageError
from ppo_mpi.tasks.text import hub
from tests.support.text import saved, text_trainer, tiny_model

TOKENS = torch.tensor([[6, 7, 8, 4]])


def adapter(vocabulary=None, **settings):
    """Writes a Llama with tied embeddings and an adapter for it. Returns their logits."""
    base = AutoModelForCausalLM.from_pretrained(saved("base", tiny_model("llama")))
    torch.manual_seed(0)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    for parameter in (p for p in adapted.parameters() if p.requires_grad):
        torch.nn.init.normal_(parameter, std=0.2)
    adapted.save_pretrained("adapter")
    return adapted(TOKENS).logits


def load(name):
    return hub.load_model("AutoModelForCausalLM", hub.Source("lm", name))


def edit(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"], "use_dora": True},
        {"trainable_token_indices": [4, 6]},
        {"vocabulary": 20},
        {"vocabulary": 20, "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits_and_so_does_the_model_saved_from_it(settings):
    expected = adapter(**settings)
    model = load("adapter")
    model.save_pretrained("merged")
    for found in model, AutoModelForCausalLM.from_pretrained("merged"):
        torch.testing.assert_close(found(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_folder_with_a_model_and_an_adapter_trains_on_from_both(lora_rank):
    start = adapter()
    shutil.copytree("base", "adapter", dirs_exist_ok=True)
    shutil.rmtree("base")
    text_trainer("adapter", lora_rank=lora_rank, lr=3e-5, total_steps=12).fit()
    moved = (AutoModelForCausalLM.from_pretrained("run/model")(TOKENS).logits - start).abs().max()
    assert 1e-5 < moved < 0.05
    assert not Path("run/model/adapter").exists()


def test_under_the_released_rules_such_a_folder_keeps_the_frozen_layout_of_its_checkpoints():
    expected = adapter()
    shutil.copytree("base", "adapter", dirs_exist_ok=True)
    model = hub.load_model("AutoModelForCausalLM", hub.Source("lm", "adapter", rules=1))
    assert not any(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_beside_a_config_with_no_weights_takes_those_of_its_base():
    expected = adapter()
    shutil.copy("base/config.json", "adapter")
    torch.testing.assert_close(load("adapter")(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_with_weights_that_fit_no_layer_is_refused():
    adapter()
    edit("adapter/adapter_config.json", target_modules=["q_proj"])
    with pytest.raises(UsageError, match="unexpected adapter keys"):
        load("adapter")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


@pytest.mark.parametrize(
    ("weights", "pickled"),
    [("base/model", "base/pytorch_model"), ("adapter/adapter_model", "adapter/adapter_model")],
)
def test_pickled_weights_run_no_code(weights, pickled):
    adapter()
    Path(f"{weights}.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, f"{pickled}.bin")
    with pytest.raises(UsageError, match="Weights only load failed"):
        load("adapter")
    assert not Path("it-ran").exists()


def test_code_that_a_config_names_is_not_loaded():
    expected = adapter()
    Path("mine.py").write_text("open('it-ran', 'w').close()")
    edit("adapter/adapter_config.json", megatron_config={"a": 1}, megatron_core="mine")
    edit("base/config.json", attn_implementation="flash_attention_2", trust_remote_code=True)
    torch.testing.assert_close(load("adapter")(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert not Path("it-ran").exists()
