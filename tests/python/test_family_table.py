"""The table of families: what `moekit families` lists is what opens, and what the docs say."""

import json
import re

import gguf_models
import hf_models
import pytest
from manual import ROOT


@pytest.fixture
def families(moekit):
    return [json.loads(line) for line in moekit("families", "--json").stdout.splitlines()]


def names(families, key, refused):
    return {name for row in families if bool(row["refusal"]) == refused for name in row[key]}


def test_the_readme_claims_no_more(families):
    readme = " ".join((ROOT / "README.md").read_text().split())
    claim = re.search(r"(\d+) of llama.cpp's (\d+) architectures. Among them are (.*?)\. ", readme)
    running, refused = (len(names(families, "architectures", each)) for each in (False, True))
    assert (int(claim[1]), int(claim[2])) == (running, running + refused)
    listed = {name for row in families if not row["refusal"] for name in row["name"].split(", ")}
    assert set(re.split(", | and ", claim[3])) <= listed


def test_a_model_type_has_one_row(families):
    types = [name for family in families for name in family["model_types"]]
    assert len(types) == len(set(types))


def test_the_text_has_what_the_json_has(moekit, families):
    text = moekit("families").stdout
    for family in families:
        for words in (family["name"], family["refusal"] or "", *family["architectures"]):
            assert words in text


def test_a_refused_family_is_named_with_its_reason(moekit, tmp_path, families):
    refused = [family for family in families if family["refusal"]]
    assert refused
    for family in refused:
        for name in family["model_types"]:
            model = hf_models.Model(hf_models.QWEN3.but(model_type=name))
            moekit.refuses(model.save(tmp_path / "hf"), f"'{name}'", family["refusal"])
        for name in family["architectures"]:
            model = gguf_models.Model(gguf_models.Recipe(name))
            moekit.refuses(model.save(tmp_path / "gguf"), f"'{name}'", family["refusal"])
