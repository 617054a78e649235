"""Chat with a Mixture-of-Experts model whose experts run in moekit.

    python examples/chat.py ibm-granite/granite-3.1-1b-a400m-instruct --quantize int8

Each line of input is a message. End with Ctrl-D; Ctrl-C stops a reply.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

import moekit


class TimedStreamer(TextStreamer):  # type: ignore[misc]
    """Prints a reply as it comes. `generate` puts the prompt first, and then each new token."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(tokens)

    def speeds(self, prompt_tokens: int) -> str:
        start, first, *rest = self.times
        text = f"prompt: {prompt_tokens} tokens, {prompt_tokens / (first - start):.1f} a second"
        if rest:
            text += (
                f"; reply: {len(rest) + 1} tokens, {len(rest) / (rest[-1] - first):.1f} a second"
            )
        return text


def questions() -> Iterator[str]:
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except (EOFError, KeyboardInterrupt):
            print()
            return


def reply(model: Any, tokenizer: Any, messages: list[dict[str, str]], most_tokens: int) -> str:
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    prompt_tokens, streamer = inputs["input_ids"].shape[1], TimedStreamer(tokenizer)
    with torch.inference_mode():
        output = model.generate(**inputs, max_new_tokens=most_tokens, streamer=streamer)
    print(f"[{streamer.speeds(prompt_tokens)}]", file=sys.stderr)
    return str(tokenizer.decode(output[0, prompt_tokens:], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a checkpoint folder or a Hugging Face model id")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--max-new-tokens", type=int, default=512)
    arguments = parser.parse_args()
    try:
        model = moekit.transformers.from_pretrained(arguments.model, arguments.quantize)
        tokenizer = AutoTokenizer.from_pretrained(
            arguments.model, clean_up_tokenization_spaces=False
        )
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if tokenizer.chat_template is None:
        sys.exit(f"{arguments.model} has no chat template: choose an instruction-tuned model")

    messages: list[dict[str, str]] = []
    for question in questions():
        asked = [*messages, {"role": "user", "content": question}]
        try:
            answer = reply(model, tokenizer, asked, arguments.max_new_tokens)
            messages = [*asked, {"role": "assistant", "content": answer}]
        except KeyboardInterrupt:
            print()


if __name__ == "__main__":
    main()
