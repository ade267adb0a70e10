"""A full disk, a read-only install, and a GPU that PyTorch has no kernels for."""

import errno
import pickle
import re
import tempfile
from contextlib import ExitStack

import pytest
import torch
from factories import limit_file_size, read_model_files

from newtongue import DataError, WriteError
from newtongue.backends import select_backend
from newtongue.filesystem import write_atomically
from newtongue.jit import compile_cached
from newtongue.progress import FinalizationStarted


def test_a_failed_atomic_write_names_the_file_and_leaves_its_contents(tmp_path):
    write_atomically(path := tmp_path / "file", b"before")
    with limit_file_size(20_000), pytest.raises(WriteError) as error:
        write_atomically(path, bytes(30_000))
    assert str(pickle.loads(pickle.dumps(error.value))).startswith(f"{path}: cannot be written")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"before"}


def test_export_to_a_full_disk_names_the_path_and_leaves_no_output(run, trained_model_dir, tmp_path):
    with limit_file_size(20_000):
        output = run("export", trained_model_dir, tmp_path / "copy", status=2).err
    assert f"newtongue: {tmp_path / 'copy'}: cannot be written" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_full_disk_while_encoding_names_the_cache(train_model, model_dir, tmp_path, use_cache):
    files, cache = read_model_files(model_dir), tmp_path / "cache" if use_cache else None
    with limit_file_size(20_000), pytest.raises(WriteError) as error:
        train_model(model_dir, "two", steps=1, cache=cache)
    assert error.value.filename.startswith(str(cache or model_dir))
    assert read_model_files(model_dir) == files


def test_a_full_disk_while_saving_leaves_the_model_intact_and_the_run_resumes(train_model, model_dir):
    files = read_model_files(model_dir)
    with ExitStack() as stack, pytest.raises(WriteError, match=re.escape(str(model_dir))):

        def fill_disk(event):
            if isinstance(event, FinalizationStarted):
                stack.enter_context(limit_file_size(20_000))

        train_model(model_dir, "two", method="head", steps=60, progress=fill_disk)
    assert read_model_files(model_dir) == files
    assert train_model(model_dir, "two", method="head", steps=60)[0].languages == ["one", "two"]


def add_one(value):
    return value + 1


def test_a_kernel_compiles_with_no_writable_cache_directory(monkeypatch):
    def create_temporary_file(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    # numba tests each candidate directory with a temporary file.
    monkeypatch.setattr(tempfile, "TemporaryFile", create_temporary_file)
    kernel = compile_cached(add_one)
    assert kernel(1) == 2
    assert kernel.stats.cache_path is None


def test_a_kernel_compiles_when_its_cache_cannot_be_saved(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    with limit_file_size(2000):
        assert compile_cached(add_one)(1) == 2
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.fixture
def unsupported_gpu(monkeypatch):
    create_ones = torch.ones

    def create_ones_or_fail(*shape, device=None, **options):
        if str(device).startswith("cuda"):
            raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nMore")
        return create_ones(*shape, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_ones_or_fail)


def test_a_gpu_with_no_kernels_falls_back_to_the_cpu(unsupported_gpu, run, trained_model_dir, tone_corpora):
    result = run("transcribe", trained_model_dir, tone_corpora / "one" / "test0.wav", "--greedy")
    assert result.out.strip()
    assert "(CUDA error: no kernel image is available for execution on the device), so the CPU is used" in result.err


def test_a_requested_gpu_with_no_kernels_is_an_error(unsupported_gpu):
    with pytest.raises(DataError, match=r"no kernel image .* add --device cpu"):
        select_backend("cuda")
