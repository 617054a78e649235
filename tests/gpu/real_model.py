"""Granite must write the plain model's text with its dense layers on the simulated torch device,
and a quarter of its experts in the cache of moekit's device.

usage: real_model.py DEVICE TRACE
"""

import sys

import torch
from simulated_device import SIMULATED
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Explain how a cache decides what to evict, and why that matters for speed."
GREEDY = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False}

device, trace = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(MODEL)
chat = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
wanted = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).generate(
    **prompt, **GREEDY
)

model = moekit.transformers.from_pretrained(
    MODEL, device_map="auto", device=device, device_cache="auto", precision="f32", trace=trace
)
assert {each.device for each in model.parameters()} == {SIMULATED}
cache = model.moekit.device_cache
cache.resize(cache.counters.expert_bytes // 4)
got = model.generate(**prompt.to(SIMULATED), **GREEDY).cpu()
model.moekit.cache.save()

print(tokenizer.decode(got[0]))
print(f"{cache.counters}\nhit rate {cache.counters.hit_rate:.1%}\n{moekit.device_info(device)}")
assert torch.equal(got, wanted), tokenizer.decode(wanted[0])
