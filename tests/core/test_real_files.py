"""Files made by llama.cpp's own tools, from a real model."""

import shutil
import subprocess
from collections import Counter

import pytest
from transformers import AutoTokenizer

from bellpull.engine.loading.weights.gguf import read_gguf
from testing.core import Core
from testing.processes import ROOT

# Its widths are whole blocks of 256, so its matrices really get the type that is asked for.
GRANITE = "granite-3.1-1b-a400m-instruct"


def greedy_reply(core, tokenizer, question):
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    tokens, done = tokenizer.encode(prompt, add_special_tokens=False), 0
    first = len(tokens)
    while len(tokens) < first + 60 and tokens[-1] != tokenizer.eos_token_id:
        token = int(core.logits(tokens, start=done)[-1].argmax())
        done = len(tokens)
        tokens.append(token)
    return tokenizer.decode(tokens[first:])


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_a_split_iq3_s_file_chats_sensibly(peers, tmp_path):
    def run(tool, *arguments):
        subprocess.run([peers / "peers/llama/bin" / tool, *arguments], check=True)

    source, whole = (peers / "gguf" / f"{GRANITE}-{kind}.gguf" for kind in ("Q8_0", "IQ3_S"))
    if not whole.exists():  # it takes many minutes, so it is kept
        importance, made = tmp_path / "importance.gguf", tmp_path / "made.gguf"
        run(
            "llama-imatrix", "-m", source, "-f", ROOT / "LICENSE", "--chunks", "2", "-o", importance
        )
        run("llama-quantize", "--allow-requantize", "--imatrix", importance, source, made, "IQ3_S")
        shutil.move(made, whole)
    run("llama-gguf-split", "--split-max-size", "250M", whole, tmp_path / "part")
    path = next(tmp_path.glob("part-00002-*"))
    weights = Counter()
    for tensor in read_gguf(path).tensors.values():
        weights[tensor.type] += tensor.elements
    assert weights["IQ3_S"] > 0.9 * weights.total()

    core, tokenizer = Core(path), AutoTokenizer.from_pretrained(peers / "models" / GRANITE)
    for question, answer in [
        ("What is the capital of France?", "Paris"),
        ("What is the chemical formula of water?", "H2O"),
        ("Who wrote Romeo and Juliet?", "Shakespeare"),
    ]:
        reply = greedy_reply(core, tokenizer, question)
        print(reply)
        assert answer in reply.replace("₂", "2")
