"""`moekit pack`, and the packed files that it writes."""

import os
import pty
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import gguf_models
import hf_models
import numpy as np
import pytest
from conftest import LAYER, TOKENS
from oracle import worst_error
from packed_files import (
    header_of,
    runs_of,
    with_every_layer,
    write_gguf_imatrix,
    write_legacy_imatrix,
)
from test_streaming import MODELS, least_budget, output_bytes, write_hollow_model

INT4 = ("--quantize", "int4")
STORED = Path(__file__).parent / "vectors" / "packed-1"


def pack(moekit, model, output, *options):
    done = moekit("pack", model, "--output", output, "--threads", 2, *options)
    assert done.returncode == 0, done.stderr
    return output


def refuses_to_pack(moekit, model, output, phrase, *options):
    before = sorted(output.parent.iterdir())
    done = moekit("pack", model, "--output", output, *options)
    assert (done.returncode, phrase in done.stderr) == (1, True), done.stderr
    assert sorted(output.parent.iterdir()) == before


def flip(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


@pytest.fixture
def written():
    return gguf_models.Model(gguf_models.GATED)


@pytest.fixture
def model(written, tmp_path):
    return written.save(tmp_path / "model")


@pytest.fixture
def packed(moekit, model, tmp_path):
    return pack(moekit, model, tmp_path / "experts.bin")


@pytest.mark.parametrize("name", MODELS)
def test_mapped_and_read_experts_have_the_bits_of_the_checkpoints(moekit, tmp_path, name):
    module, recipe = MODELS[name]
    written = with_every_layer(module.Model(recipe))
    path = written.save(tmp_path / "model")
    moekit.write_input(written.layer.hidden)
    quantize = [(), INT4, (), ("--quantize", "int8")][list(MODELS).index(name) % 4]
    named = ("--packed", pack(moekit, path, tmp_path / "experts", *quantize))
    wanted = output_bytes(moekit, path, *quantize)
    assert output_bytes(moekit, path, *named) == wanted
    budget = f"{least_budget(moekit, path, *named)}K"
    assert output_bytes(moekit, path, *named, "--memory", budget) == wanted


def test_the_container_is_safetensors_with_an_aligned_run_for_each_expert(packed):
    data = packed.read_bytes()
    header, start = header_of(data)
    assert header.pop("__metadata__")["version"] == "1"
    edges = np.array(sorted(each["data_offsets"] for each in header.values())).ravel()
    assert edges[0] == 0
    assert (edges[1:-1:2] == edges[2::2]).all()
    assert start + edges[-1] == len(data)
    offsets, sizes = runs_of(data, LAYER).reshape(-1, 2).T
    assert not (offsets % 4096).any()
    assert (offsets[1:] == (offsets + sizes)[:-1]).all()


@pytest.mark.parametrize("name", ["none", "calibrated"])
def test_a_file_of_version_1_still_opens(moekit, tmp_path, name):
    """vectors/README.md says how these were made. They must never be made again."""
    shutil.unpack_archive(f"{STORED}.tar.xz", tmp_path, filter="data")
    path, named = tmp_path / "model.gguf", ("--packed", tmp_path / f"{name}.moekit")
    assert moekit("inspect", path, *named).returncode == 0
    np.save(moekit.input, np.tile(np.load(tmp_path / "x.npy"), (TOKENS // 2, 1)))
    for layer, wanted in enumerate(np.load(tmp_path / f"{name}.npy")):
        for more in ((), ("--memory", "96K")):
            done = moekit.run(path, *named, "--precision", "f32", *more, layer=layer)
            assert done.returncode == 0, done.stderr
            assert worst_error(np.load(moekit.output)[:2], wanted) < 2e-5


def test_a_file_beside_the_model_serves_its_own_quantisation_and_model(moekit, written, model):
    other = shutil.copy(model, model.with_name("other.gguf"))
    beside = pack(moekit, model, model.with_name("any name.moekit"), *INT4)
    assert output_bytes(moekit, model, *INT4) == output_bytes(moekit, other, *INT4)
    flip(beside, runs_of(beside.read_bytes(), LAYER)[-1, 0, 0])  # which shows who reads it
    model.with_name("._any name.moekit").write_bytes(b"AppleDouble")
    output_bytes(moekit, model)
    output_bytes(moekit, other, *INT4)
    output_bytes(moekit, model, *INT4, "--packed", "none")
    moekit.refuses(model, "any name.moekit", "damaged", "the shared expert", options=INT4)
    pack(moekit, model, model.with_name("second.moekit"), *INT4)
    moekit.refuses(model, "any name.moekit", "second.moekit", "name one", options=INT4)


def test_any_part_of_a_model_finds_the_file_in_its_folder(moekit, tmp_path):
    folder = with_every_layer(hf_models.Model(hf_models.QWEN3)).save(tmp_path / "model", shards=3)
    beside = pack(moekit, folder, folder / "none.moekit")
    os.truncate(beside, beside.stat().st_size - 1)
    for path in (folder, max(folder.glob("*.safetensors"))):
        moekit.refuses(path, "none.moekit", "truncated")
    output_bytes(moekit, folder, *INT4)  # a file that is cut short still says what it is for


def test_options_that_contradict_a_named_file(moekit, model, packed, tmp_path):
    moekit.refuses(model, "experts.bin", "none, but int4", options=("--packed", packed, *INT4))
    moekit.refuses(model, "model.gguf", options=("--packed", model))
    moekit.refuses(model, "absent", "No such file", options=("--packed", tmp_path / "absent"))
    moekit.refuses(packed, "experts.bin", "a packed file")
    assert moekit("bench", "--preset", "qwen3-30b-a3b", "--packed", packed).returncode == 2


@pytest.mark.parametrize("held", ["indices", "expanded"])
def test_codebooks_are_held_as_the_file_has_them(moekit, tmp_path, held):
    path = gguf_models.Model(gguf_models.WEIGHT_TYPES["IQ2_XS"]).save(tmp_path / "model")
    moekit.write_input(256)
    wanted, other = (
        output_bytes(moekit, path),
        ("--codebooks", "indices" if held[0] == "e" else "expanded"),
    )
    beside = pack(moekit, path, path.with_suffix(".moekit"), "--codebooks", held)
    assert output_bytes(moekit, path) == output_bytes(moekit, path, *other) == wanted
    moekit.refuses(path, f"codebooks are {held}", options=("--packed", beside, *other))


def test_a_copied_model_is_compared_and_accepted(moekit, model, packed, tmp_path):
    copy = shutil.copy(model, tmp_path / "renamed.gguf")
    assert output_bytes(moekit, copy, "--packed", packed) == output_bytes(moekit, model)
    assert "copied or touched" in moekit("inspect", copy, "--packed", packed).stdout
    said = moekit("inspect", model, "--packed", packed).stdout
    assert "whole and current" in said
    assert "touched" not in said


@pytest.mark.parametrize("options", [(), ("--memory", "64K")], ids=["mapped", "read"])
def test_one_changed_bit_of_the_model_is_noticed(moekit, written, model, packed, options):
    """The file keeps its size, its inode and its time of modification."""
    before, stored = model.stat(), written.tensors[f"blk.{LAYER}.ffn_down_shexp.weight"][0]
    flip(model, model.read_bytes().index(stored.tobytes()) + stored.nbytes - 1)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    phrases = "experts.bin", "stale", "down matrix of the shared expert in layer 1"
    moekit.refuses(model, *phrases, options=("--packed", packed, *options))


@pytest.mark.parametrize("part", ["bias", "scale"])
def test_a_changed_bias_is_refused_and_a_changed_factor_followed(moekit, tmp_path, part):
    recipes = gguf_models.ARCHITECTURES["gpt-oss"], gguf_models.WEIGHT_TYPES["NVFP4-scaled"]
    written = gguf_models.Model(recipes[part == "scale"])
    path = written.save(tmp_path / "model")
    named = ("--packed", pack(moekit, path, tmp_path / "experts"))
    before = output_bytes(moekit, path)
    written.tensors[f"blk.{LAYER}.ffn_down_exps.{part}"][0][...] *= 2
    written.save(tmp_path / "model")
    if part == "bias":
        moekit.refuses(path, "stale", "another bias", options=named)
    else:
        assert output_bytes(moekit, path, *named) == output_bytes(moekit, path) != before


def test_other_models_are_refused(moekit, packed, tmp_path):
    wider = gguf_models.Model(gguf_models.GATED.but(intermediate_size=64)).save(tmp_path / "wider")
    moekit.refuses(wider, "experts.bin", "another shape", options=("--packed", packed))
    write_hollow_model(tmp_path / "deep.gguf", 3, 8, 64)
    moekit.refuses(tmp_path / "deep.gguf", "no layer 2", layer=2, options=("--packed", packed))


def test_a_later_version_is_refused(moekit, model, packed):
    packed.write_bytes(packed.read_bytes().replace(b'"version":"1"', b'"version":"2"', 1))
    moekit.refuses(model, "experts.bin", "version 2", options=("--packed", packed))


def test_flipped_bits_and_cuts_are_refused_by_name(moekit, model):
    """The file is found, not named, so that passing over it would show too."""
    beside = pack(moekit, model, model.with_suffix(".moekit"))
    data, rng = beside.read_bytes(), random.Random(1)
    start = header_of(data)[1]
    first_run, text = runs_of(data, LAYER)[0, 0, 0], len(data[:start].rstrip())
    places = [data.index(b"model.gguf"), *range(8)]
    for begin, end in ((8, text), (text, start), (start, first_run), (first_run, len(data))):
        places += rng.sample(range(begin, end), 20)
    for place in places:
        bit = rng.randrange(8)
        flip(beside, place, bit)
        moekit.refuses(model, "model.moekit", options=rng.choice([(), ("--memory", "64K")]))
        flip(beside, place, bit)
    for length in (len(data) + 1, len(data) - 4096, first_run, start, 100, 7, 0):
        os.truncate(beside, length)
        moekit.refuses(model, "model.moekit")


def test_only_a_packed_file_is_replaced(moekit, model, packed, tmp_path):
    pack(moekit, model, packed, *INT4)
    assert header_of(packed.read_bytes())[0]["__metadata__"]["quantize"] == "int4"
    refuses_to_pack(moekit, model, model, "the model")
    for name in ("notes.txt", "download.partial"):
        (tmp_path / name).write_text("precious")
        refuses_to_pack(moekit, model, tmp_path / name.removesuffix(".partial"), "no packed file")
    refuses_to_pack(moekit, model, Path("/dev/null"), "a device")
    folder = hf_models.Model(hf_models.QWEN3).save(tmp_path / "folder")
    refuses_to_pack(moekit, folder, folder / "int4.safetensors", "part of the checkpoint")


def test_a_failed_write_leaves_the_earlier_file_and_no_draft(moekit, model, packed):
    before = packed.read_bytes()
    done = subprocess.run(
        [*moekit.program, "pack", model, "--output", packed],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192)),
        capture_output=True,
        check=False,
    )
    assert done.returncode == 1
    assert b"cannot write" in done.stderr
    assert packed.read_bytes() == before
    assert not list(packed.parent.glob("*.partial"))


class Slow:
    """A model that takes long enough to pack for a signal to land in the middle."""

    def __init__(self, moekit, folder):
        self.written = gguf_models.Model(gguf_models.QWEN3.but(hidden=1024, intermediate_size=256))
        self.model, self.output = self.written.save(folder / "model"), folder / "slow.moekit"
        self.draft = folder / "slow.moekit.partial"
        means = {f"blk.{LAYER}.ffn_up_exps.weight": np.ones((8, 1024))}
        self.options = (*INT4, "--imatrix", write_legacy_imatrix(folder / "imatrix", means))
        self.command = [*moekit.program, "pack", self.model, "--output", self.output]
        self.command += ["--threads", "1", *self.options]

    def start_and_stop_midway(self):
        """Returns a process that is stopped, and has written some matrices but not all."""
        for _ in range(20):
            self.output.unlink(missing_ok=True)
            process = subprocess.Popen(
                self.command,
                stderr=subprocess.PIPE,
                text=True,
                # A background job ignores SIGINT, and its children would too.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            while process.poll() is None and not self.is_midway():
                time.sleep(0.001)
            process.send_signal(signal.SIGSTOP)
            if self.is_midway():
                return process
            process.send_signal(signal.SIGCONT)
            process.communicate()
        raise AssertionError("the packer was never caught at work")

    def is_midway(self):
        try:
            with self.draft.open("rb") as file:
                data = file.read(8192)
        except FileNotFoundError:
            return False
        return len(data) == 8192 and 2 <= np.count_nonzero(runs_of(data, LAYER)[..., 1]) < 16


@pytest.fixture
def slow(moekit, tmp_path):
    return Slow(moekit, tmp_path)


def test_killing_the_packer_at_random_moments(moekit, slow, tmp_path):
    start = time.monotonic()
    wanted = pack(moekit, slow.model, tmp_path / "whole", *slow.options).read_bytes()
    seconds, rng = time.monotonic() - start, random.Random(2)
    for _ in range(int(os.environ.get("MOEKIT_KILLS", "8"))):
        with subprocess.Popen(slow.command, stdout=subprocess.DEVNULL) as process:
            time.sleep(rng.uniform(0, seconds))
            process.kill()
        assert not slow.output.exists() or slow.output.read_bytes() == wanted
        if slow.draft.exists() and (size := slow.draft.stat().st_size):
            flip(slow.draft, rng.randrange(size))  # as a power cut might
    subprocess.run(slow.command, check=True)
    assert slow.output.read_bytes() == wanted
    assert not slow.draft.exists()


def test_ctrl_c_keeps_the_work_and_a_second_packer_is_turned_away(moekit, slow, tmp_path):
    with slow.start_and_stop_midway() as process:
        second = subprocess.run(slow.command, capture_output=True, text=True, check=False)
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        assert "goes on" in process.communicate()[1]
        assert process.returncode == -signal.SIGINT
    assert second.returncode == 1
    assert "another process" in second.stderr
    assert not slow.output.exists()
    # The first matrix is in the draft already, and must not be kept.
    slow.written.tensors[f"blk.{LAYER}.ffn_gate_exps.weight"][0][0, 0, 0] = 1
    slow.written.save(slow.model.parent)
    done = subprocess.run(slow.command, capture_output=True, text=True, check=True)
    assert "were kept from an earlier run" in done.stdout
    whole = pack(moekit, slow.model, tmp_path / "whole", *slow.options)
    assert slow.output.read_bytes() == whole.read_bytes()


def test_memory_is_bounded_and_a_terminal_gets_a_bar(moekit, tmp_path):
    size = write_hollow_model(tmp_path / "model.gguf", 4, 32, 512)
    ours, theirs = pty.openpty()
    command = [*moekit.program, "pack", tmp_path / "model.gguf", "--output", tmp_path / "out"]
    peak = ["time", "--format=%M", f"--output={tmp_path / 'peak'}"]
    with subprocess.Popen(
        [*peak, *command, *INT4, "--threads=1"], stderr=theirs, start_new_session=True
    ) as process:
        while process.poll() is None and not any(
            each.stat().st_blocks > 8000 for each in tmp_path.glob("out.partial")
        ):
            time.sleep(0.001)
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(0.3)  # the bar waits until work has taken a while
        os.killpg(process.pid, signal.SIGCONT)
    os.close(theirs)
    shown = os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0
    assert b"packing [#" in shown
    assert b" left" in shown
    assert int((tmp_path / "peak").read_text()) * 1024 < size / 10


class Calibration:
    """Inputs of which a few columns are far larger than the rest, as in real models."""

    def __init__(self, moekit, folder):
        self.written = gguf_models.Model(gguf_models.GATED.but(hidden=320))
        self.model, rng = self.written.save(folder / "model"), np.random.default_rng(4)
        sizes = np.where(rng.random(320) < 0.06, 4, 0.1)
        self.x = np.float32(rng.normal(size=(TOKENS, 320)) * sizes)
        np.save(moekit.input, self.x)
        self.means = {
            f"blk.{LAYER}.ffn_gate_up_exps.weight": np.tile(sizes**2, (8, 1)),
            f"blk.{LAYER}.ffn_up_shexp.weight": sizes[None] ** 2,
        }


@pytest.fixture
def calibration(moekit, tmp_path):
    return Calibration(moekit, tmp_path)


def test_both_formats_of_importance_matrix_lower_the_error(moekit, calibration, tmp_path):
    def result(*options, precision="f32"):
        output_bytes(moekit, calibration.model, "--precision", precision, *options)
        return np.load(moekit.output)

    def calibrated(write, means):
        imatrix = write(tmp_path / "imatrix", means)
        return "--packed", pack(
            moekit, calibration.model, tmp_path / "out", *INT4, "--imatrix", imatrix
        )

    exact, means = result(), calibration.means
    misled = result(
        *calibrated(write_gguf_imatrix, {k: np.roll(v, 1, 1) for k, v in means.items()})
    )
    legacy = result(*calibrated(write_legacy_imatrix, means))
    named = calibrated(write_gguf_imatrix, means)
    np.testing.assert_array_equal(result(*named), legacy)
    for worse in (misled, result(*INT4)):
        assert np.linalg.norm(legacy - exact) < 0.85 * np.linalg.norm(worse - exact)
    assert worst_error(legacy, result(*named, precision="reference")) < 2e-5


def test_the_inputs_means_lower_it_further(moekit, calibration, tmp_path):
    rng, errors = np.random.default_rng(5), []
    mean = rng.normal(size=320)
    np.save(moekit.input, np.float32(mean + 0.3 * rng.normal(size=(TOKENS, 320))))
    exact = moekit.result(calibration.model)
    squares = {k: np.resize(mean**2 + 0.09, v.shape) for k, v in calibration.means.items()}
    for inputs in (None, mean):
        options = (*INT4, "--imatrix", write_gguf_imatrix(tmp_path / "im", squares, inputs=inputs))
        named = ("--packed", pack(moekit, calibration.model, tmp_path / "out", *options))
        output_bytes(moekit, calibration.model, "--precision", "f32", *named)
        errors.append(np.linalg.norm(np.load(moekit.output) - exact))
    assert errors[1] < 0.8 * errors[0]


def test_importance_matrices_that_do_not_fit(moekit, calibration, tmp_path):
    def refused(imatrix, phrase):
        options = (*INT4, "--imatrix", imatrix)
        refuses_to_pack(moekit, calibration.model, tmp_path / "out", phrase, *options)

    name, imatrix = f"blk.{LAYER}.ffn_up_exps.weight", tmp_path / "imatrix"
    for write in (write_gguf_imatrix, write_legacy_imatrix):
        refused(write(imatrix, {name: np.ones((8, 64))}), "is not 8 x 320 floats")
        refused(write(imatrix, {"output.weight": np.ones((1, 320))}), "no entry for any")
        refused(write(imatrix, {name: np.full((8, 320), np.nan)}), "no sum of squares")
        os.truncate(write(imatrix, calibration.means), 5000)
        refused(imatrix, "truncated")
    refused(calibration.model, "general.type")
    imatrix.write_text("version https://git-lfs.github.com/spec/v1")
    refused(imatrix, "Git LFS")
    assert moekit("pack", calibration.model, "--output", "o", "--imatrix", imatrix).returncode == 2


def test_experts_that_the_text_never_chose_are_counted(moekit, calibration, tmp_path):
    calibration.means[f"blk.{LAYER}.ffn_gate_up_exps.weight"][3] = 0
    options = (*INT4, "--imatrix", write_gguf_imatrix(tmp_path / "imatrix", calibration.means))
    done = moekit("pack", calibration.model, "--output", tmp_path / "out", *options)
    assert "no data for 11," in done.stdout  # nine down matrices, and that gate and up


def test_bench_and_check_take_a_packed_file(moekit, model, packed, tmp_path):
    done = moekit("bench", model, "--packed", packed, "--verify", "--seconds", 0.01, "--tokens", 1)
    assert done.returncode == 0, done.stderr
    np.save(tmp_path / "theirs.npy", moekit.result(model) * 2)
    files = "--input", moekit.input, "--against", tmp_path / "theirs.npy"
    done = moekit("check", model, "--layer", LAYER, *files, "--packed", packed)
    assert "2 times the right one" in done.stdout
