"""GGUF export and llama.cpp's programs: the types of its quantiser, the architectures that it knows, and its converter."""

import dataclasses
import json
import shlex
import shutil

import pytest
import torch

from memtune.export.gguf import OWN_TYPES, quantizer
from memtune.export.gguf.families import FAMILIES
from tests.support.libraries import Optional
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.tiny import make_model
from tests.support.training import LORA, stock_model

gguf = Optional("gguf")
pytestmark = pytest.mark.needs("gguf")
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_key_value_heads": 4}


@pytest.fixture
def only_on_path(tmp_path, monkeypatch):
    """Leaves none of llama.cpp's programs on the PATH but those named."""

    def keep(*programs):
        (folder := tmp_path / "bin").mkdir()
        for program in programs:
            (folder / program).symlink_to(shutil.which(program))
        monkeypatch.setenv("PATH", str(folder))
        return folder

    return keep


@needs_llama_cpp
@pytest.mark.slow
def test_every_type_of_llama_quantize_is_written_unless_it_needs_an_importance_matrix(command, tmp_path):
    folder, whole = make_model(tmp_path / "model", **WHOLE_BLOCKS), tmp_path / "whole.gguf"
    assert command("export", folder, "--to", whole)[0] == 0
    names = quantizer.known_types(quantizer.find()).difference(OWN_TYPES)
    assert {"q2_k", "q4_1", "q6_k", "iq4_xs", "mxfp4_moe", *quantizer.NEED_IMPORTANCE} <= names
    for name in sorted(names):
        status, _, error = command("export", folder, "--to", file := tmp_path / f"{name}.gguf", "--quantize", name)
        if name in quantizer.NEED_IMPORTANCE:
            assert status == 2 and "llama-imatrix" in error and not file.exists()
            with pytest.raises(quantizer.NeedsImportance):
                quantizer.quantize(whole, file, name)
        else:
            assert status == 0, error
            assert gguf.LlamaFileType(gguf.GGUFReader(file).fields["general.file_type"].contents()).name.startswith(
                f"MOSTLY_{name.upper()}"
            )


@needs_llama_cpp
def test_an_unknown_type_is_refused_with_the_list_before_the_model_is_opened(command, tmp_path):
    status, _, error = command("export", tmp_path / "missing", "--to", tmp_path / "a.gguf", "--quantize", "q5_km")
    assert status == 2 and "Did you mean 'q5_k_m'?" in error and "q4_0, iq3_m" in error and "iq1_s" not in error


@needs_llama_cpp
@pytest.mark.slow
def test_eval_scores_a_type_of_llama_quantize_or_says_why_not(bench, command, tmp_path):
    source = f"model.source={make_model(tmp_path / 'model', **WHOLE_BLOCKS)}"
    run = bench.train(source, "max_steps=1", "validation.share=0.2").output_dir
    for name in ("q6_k", "q1_0"):
        assert command("export", run, "--to", tmp_path / f"{name}.gguf", "--quantize", name)[0] == 0
    exact, rounded = (
        json.loads(command("eval", run, "--json", *more)[1])["loss"]
        for more in ([], ["--export", tmp_path / "q6_k.gguf"])
    )
    assert 0 < abs(exact - rounded) < 0.1
    assert "cannot expand q1_0" in command("eval", run, "--export", tmp_path / "q1_0.gguf")[2]


def test_a_broken_llama_quantize_is_reported_and_stops_no_type_of_memtunes_own(command, assets, tmp_path, only_on_path):
    program = only_on_path() / "llama-quantize"
    program.write_text("#!/bin/sh\necho 'libllama.so: not found' >&2\nexit 127\n")
    program.chmod(0o755)
    status, _, error = command("export", assets / "tied", "--to", tmp_path / "a.gguf", "--quantize", "q6_k")
    assert status == 2 and "libllama.so: not found" in error
    assert command("export", assets / "tied", "--to", tmp_path / "a.gguf", "--quantize", "q8_0")[0] == 0


@needs_llama_cpp
@pytest.mark.parametrize("program", ["llama-quantize", "llama-tokenize", "llama-server", None])
def test_an_architecture_is_refused_only_if_the_installed_llama_cpp_lacks_it(
    command, assets, tmp_path, monkeypatch, only_on_path, program
):
    only_on_path(*filter(None, [program]))
    assert command("export", assets / "tied", "--to", tmp_path / "known/a.gguf")[0] == 0
    for name, family in FAMILIES.items():
        monkeypatch.setitem(FAMILIES, name, dataclasses.replace(family, architecture="newer"))
    status, _, error = command("export", assets / "tied", "--to", tmp_path / "newer/a.gguf")
    if program:
        assert status == 2 and "does not know the architecture newer" in error and not list(tmp_path.glob("newer/*"))
    else:
        assert status == 0 and (tmp_path / "newer/a.gguf").is_file()


def advised(command, source, target, *options):
    status, _, error = command("export", source, "--to", target, *options)
    assert status == 2 and "cannot write this model as GGUF" in error
    return [shlex.split(line) for line in error.splitlines() if line.startswith("  ")]


def test_another_family_gets_the_converters_commands_with_paths_that_are_free(command, tmp_path):
    source, target = make_model(tmp_path / "it's a model", "gpt2"), tmp_path / "my $file.gguf"
    (tmp_path / "my $file-merged").mkdir()
    folder, whole = str(tmp_path / "my $file-merged-2"), str(tmp_path / "my $file-bf16.gguf")
    merge = ["memtune", "export", str(source), "--to", folder]
    convert = ["python", "convert_hf_to_gguf.py", folder, "--outfile"]
    assert advised(command, source, target, "--quantize", "q8_0") == [
        merge,
        [*convert, str(target), "--outtype", "q8_0"],
    ]
    assert advised(command, source, target, "--dtype", "fp32") == [
        [*merge, "--dtype", "fp32"],
        [*convert, str(target), "--outtype", "f32"],
    ]
    assert advised(command, source, target, "--quantize", "q4_0") == [
        merge,
        [*convert, whole, "--outtype", "bf16"],
        ["llama-quantize", whole, str(target), "q4_0"],
    ]


@pytest.mark.parametrize("source", ["", "checkpoints/step-1"])
@pytest.mark.parametrize("mode", ["full", "lora"])
def test_the_advised_export_writes_the_tuned_model(bench, command, tmp_path, mode, source):
    base = make_model(tmp_path / "base", "qwen3", attention_bias=True)
    job = [f"model.source={base}", *(LORA if mode == "lora" else []), "max_steps=2", "save_every_n_steps=1"]
    result = f"{bench.train(*job).output_dir}/{source}"
    moved = ["--base", base.rename(tmp_path / "moved")]
    (_, *arguments), _ = advised(command, result, tmp_path / "a.gguf", *moved)
    assert command(*arguments)[0] == 0 and command("export", result, "--to", tmp_path / "direct", *moved)[0] == 0
    found, expected = (stock_model(tmp_path / name).state_dict() for name in ("a-merged", "direct"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
