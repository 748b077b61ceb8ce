from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi.tasks.text.hub import Export, save_model
from ppo_mpi.tasks.text.model import Decoder, TextPolicy, with_adapters
from tests.support.gpu import simulated_gpu
from tests.support.text import tiny_model, tiny_tokenizer


def test_each_further_token_costs_one_wait_and_no_upload():
    lm, counts = tiny_model("mamba"), []  # its own code reads no value
    with simulated_gpu() as gpu:
        decoder = Decoder(TextPolicy(lm, 1.0).to("cuda"))
        for limit in 2, 7:
            gpu.forget()
            decoder.decode([np.array([5, 6])] * 3, limit, np.full((3, limit), 0.5, np.float32))
            counts.append((len(gpu.waits), len(gpu.uploads)))
    assert np.subtract(counts[1], counts[0]).tolist() == [5, 0]


@pytest.mark.parametrize("has_adapters", [False, True])
def test_saving_allocates_nothing_on_the_gpu(has_adapters):
    lm, tokenizer = tiny_model("llama").bfloat16(), tiny_tokenizer()
    expected = lm.model.norm.weight.detach().float().numpy()
    lm = with_adapters(lm, 2) if has_adapters else lm
    with simulated_gpu() as gpu:
        lm.to("cuda")
        gpu.forget()
        save_model(Export(lm, tokenizer, False, {}), {}, Path("model"))
        assert (gpu.allocations, lm.device.type) == ([], "cuda")
    stored = load_file("model/model.safetensors")["model.norm.weight"]
    np.testing.assert_array_equal(stored, expected, strict=True)
