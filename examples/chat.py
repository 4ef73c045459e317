"""Chat with SmolLM2 in 4 bits. It needs `onnxruntime`, to quantise, and the extras `onnx`, `torch` and `models`.

Give a question as the argument, or one turn a line on standard input. The first run exports the model to ONNX and
quantises it, which takes a few minutes.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import platformdirs
import torch
from generate_text import empty_cache, exported
from onnx import numpy_helper
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tensorglass as tg

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = platformdirs.user_cache_path("tensorglass-examples") / "smollm2-4-bits"


def export(path):
    """Write one step of the model in f32. It takes `tokens`, and keys and values as `cache_0`, `cache_1` and so on."""
    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    names = ["tokens"] + [f"cache_{n}" for n in range(2 * model.config.num_hidden_layers)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(exported(model), f=path, input_names=names, verbose=False)


def untie_head(graph):
    """Give the head its own weights. It reads a transpose of the embedding table, which the quantiser passes over."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in weights]:
        table = numpy_helper.to_array(weights[node.input[0]])
        graph.initializer.append(numpy_helper.from_array(table.T, node.output[0]))
        graph.node.remove(node)


def quantize(source, path, accuracy_level=4):
    """Write the model with 4-bit weights in blocks of 32. At accuracy level 4, products round inputs to 8 bits."""
    logging.basicConfig(level=logging.WARNING)  # before the import, which would have every step logged
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(source)
    untie_head(model.graph)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=accuracy_level)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path), use_external_data_format=True)


def model_file(folder):
    """The path of the quantised model in `folder`. It is moved there last, so an interrupted run leaves no half."""
    path = folder / "model.onnx"
    if not path.exists():
        print(f"Exporting and quantising {REPOSITORY} into {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            export(scratch / "f32.onnx")
            quantize(scratch / "f32.onnx", scratch / "model.onnx")
            for file in "model.onnx.data", "model.onnx":
                (scratch / file).replace(folder / file)
    return path


class Chat:
    """A conversation, with the keys and values of the tokens that the model has read."""

    def __init__(self, path):
        self.tokenizer, self.config = AutoTokenizer.from_pretrained(REPOSITORY), AutoConfig.from_pretrained(REPOSITORY)
        self.messages, self.tokens_read = [], []
        self.cache = [x.numpy() for x in empty_cache(self.config)]
        self.step = tg.compile(tg.load(path), donate=range(1, 1 + len(self.cache)))

    def next_token(self, tokens):
        """Read more tokens, and give the likeliest to follow them."""
        if len(self.tokens_read) + len(tokens) > self.config.max_position_embeddings:
            sys.exit(f"The conversation is longer than the model's {self.config.max_position_embeddings} tokens.")
        scores, *self.cache = self.step(np.array([tokens]), *self.cache)
        self.tokens_read += tokens
        return int(scores.argmax())

    def answer(self, question, limit):
        """Yield the tokens of the answer, up to `limit` of them."""
        self.messages.append({"role": "user", "content": question})
        prompt = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True, return_dict=False)
        if prompt[: len(self.tokens_read)] != self.tokens_read:
            # The tokenizer splits the last answer otherwise than the model did, so the cache is of no use.
            self.tokens_read, self.cache = [], [x.numpy() for x in empty_cache(self.config)]
        tokens, unread = [], prompt[len(self.tokens_read) :]
        while len(tokens) < limit and (token := self.next_token(unread)) != self.tokenizer.eos_token_id:
            yield token
            tokens.append(token)
            unread = [token]
        self.messages.append({"role": "assistant", "content": self.tokenizer.decode(tokens)})


def print_answer(chat, question, limit):
    """Print the answer as it comes, and then its speed on standard error."""
    streamer, start, arrivals = TextStreamer(chat.tokenizer), time.perf_counter(), []
    for token in chat.answer(question, limit):
        arrivals.append(time.perf_counter())
        streamer.put(np.array([token]))
    streamer.end()
    if len(arrivals) > 1:
        # The median leaves out the wait for compilation, which the total shows.
        rate = 1 / statistics.median(later - earlier for earlier, later in pairwise(arrivals))
        total = f"{len(arrivals)} tokens in {arrivals[-1] - start:.1f} s, with the prompt and any compilation"
        print(f"[{rate:.1f} tokens a second at the median; {total}]", file=sys.stderr)


def turns():
    """The lines of standard input that are not blank."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?")
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens in an answer (default: %(default)s)")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the model is kept (default: %(default)s)")
    options = parser.parse_args()
    conversation = Chat(model_file(options.folder))
    for turn in [options.question] if options.question else turns():
        print_answer(conversation, turn, options.tokens)
