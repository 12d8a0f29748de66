"""Whatever happens to the disk cache, the answer is right."""

import errno
import os
import platform
import shutil
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu import compiler
from fusewright.backends.cuda import nvrtc
from fusewright.system import cache, files
from tests.support import HAS_NVRTC, assert_same, cuda_plan, integers, output_of, python

PROGRAM = """
import numpy as np, fusewright as fw
x = np.random.default_rng(0).integers(-9, 9, (50, 70))
assert (fw.jit(lambda v: fw.sum(v * 3, axis=1))(x) == (x * 3).sum(1)).all()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(folder, monkeypatch):
    """Calls a new function, and says how often the compiler ran."""
    compiler.compiler()
    shutil.rmtree(folder, ignore_errors=True)  # with the compiler's probe in it
    commands, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: commands.append(command) or run(command, **options)
    )

    def count():
        commands.clear()
        x = integers(50, 70)
        assert_same(fw.jit(lambda v: v * 3)(x), x * 3)
        return len(commands)

    return count


def fetched(recipe, content=b"right"):
    """Whether it had to be built."""
    built = []
    assert cache.fetch(recipe, "so", lambda: built.append(1) or content) == content
    return bool(built)


def test_eight_processes_compile_the_same_kernel(folder):
    together = "import os, fusewright, numpy\nfor _ in range(3): os.fork()\n"  # eight, which start at one moment
    waits = "while True:\n try: assert os.wait()[1] == 0\n except ChildProcessError: break\nos.write(1, b'.')"
    assert output_of("-c", together + PROGRAM + waits) == "." * 8
    assert sorted(path.suffix for path in folder.iterdir()) == [".probe", ".so"]
    (entry,) = folder.glob("*.so")
    written = entry.stat().st_mtime_ns
    output_of("-c", PROGRAM)
    assert entry.stat().st_mtime_ns == written


def test_a_kill_in_the_middle_of_a_write(folder):
    limit = """
import resource, signal
from fusewright.backends.cpu import compiler
from fusewright.system import cache
compiler.compiler(), cache.trim(0)
write = cache._write
def cut_short(*args):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0)), resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    write(*args)
cache._write = cut_short
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
"""
    assert python("-c", limit + PROGRAM).returncode == -signal.SIGXFSZ
    (draft,) = folder.iterdir()
    assert draft.stat().st_size == 999
    output_of("-c", PROGRAM)
    assert not cache.trim(10**9)  # its writer may be alive
    os.utime(draft, (0, 0))
    assert [entry.path for entry in cache.trim(10**9)] == [draft] and len(list(folder.glob("*.so*"))) == 1


def test_a_damaged_binary_is_built_again(builds, folder):
    assert (builds(), builds()) == (1, 0)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[:500], whole[:4000] + bytes([whole[4000] ^ 1]) + whole[4001:]):
        entry.write_bytes(damaged)
        assert (builds(), builds()) == (1, 0)


def link_to_copy(entry, _):
    entry.symlink_to(entry.rename(entry.with_name("elsewhere")))


HARMS = {
    "emptied": lambda entry, _: entry.write_bytes(b""),
    "lengthened": lambda entry, _: entry.write_bytes(entry.read_bytes() + b"\0"),
    "swapped for another entry": lambda entry, other: other.replace(entry),
    "writable by others": lambda entry, _: entry.chmod(0o666),
    "a link": link_to_copy,
    "a pipe": lambda entry, _: entry.unlink() or os.mkfifo(entry),
    "a folder": lambda entry, _: entry.unlink() or entry.mkdir(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_an_altered_entry_is_not_used(harm, folder):
    assert fetched("recipe") and not fetched("recipe")
    (entry,) = folder.iterdir()
    fetched("another", b"wrong")
    HARMS[harm](entry, *set(folder.iterdir()) - {entry})
    assert fetched("recipe")


def test_it_is_private_to_its_user(folder, monkeypatch):
    umask = os.umask(0)
    try:
        fetched("recipe")
    finally:
        os.umask(umask)
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    # Now every file is someone else's, even one with the right name and digest.
    assert fetched("recipe") and fetched("recipe") and len(list(folder.iterdir())) == 2
    assert not cache.entries() and not cache.trim(0)


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_disk_only_costs_time(fault, builds, folder, monkeypatch):
    def failing(path, *args, **options):
        if fault == errno.ENOSPC:
            open(path, *args, **options).close()
        raise OSError(fault, os.strerror(fault), path)

    monkeypatch.setattr(files, "open", failing, raising=False)
    assert (builds(), builds()) == (1, 1) and not list(folder.iterdir())


def test_a_cache_that_cannot_be_a_folder(builds, folder):
    folder.touch()
    assert (builds(), builds()) == (1, 1)


def test_with_no_room_to_compile_the_message_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    x = integers(9)
    with pytest.raises(fw.ToolchainError, match="TMPDIR"):
        fw.jit(lambda v: v.__iadd__(1))(x)
    assert_same(x, integers(9))


def test_other_compilers_libraries_and_cpus_have_entries_of_their_own(builds, monkeypatch):
    ours = compiler.compiler()
    assert builds() == 1
    for other in (
        ours._replace(macros=ours.macros + "#define __AVX9000__"),
        ours._replace(command=(*ours.command, "-O2")),
    ):
        monkeypatch.setattr(compiler, "compiler", lambda other=other: other)
        assert builds() == 1
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "9.9"))
    assert (builds(), builds()) == (1, 0)


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
def test_each_gpu_has_entries_of_its_own():
    codes = [cuda_plan(lambda x: x * 3, integers(9), arch=arch).kernels[0]._code for arch in (80, 89)]
    assert codes[0].source == codes[1].source
    assert [nvrtc.build(code) for code in codes * 2] == [nvrtc.compile_source(code).cubin for code in codes] * 2


def test_another_version_s_plans_and_kernels_are_not_used(builds, monkeypatch):
    from fusewright.api.specializations import Settings
    from fusewright.ops.pointwise import PRIMITIVES
    from fusewright.plan import cache as plan_cache

    def negated():
        return fw.Function(lambda x: -x, _settings=Settings(name="remembered"))(integers(9))

    with monkeypatch.context() as older:
        older.setattr(plan_cache, "_package_digest", lambda: "one with a bug")
        older.setitem(PRIMITIVES["negative"].spellings, ("cpu", "int64"), "{0}")
        assert_same(negated(), integers(9))
    assert_same(negated(), -integers(9))


def test_it_is_bounded_and_keeps_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_SIZE", "100 kB")
    now, random = time.time(), np.random.default_rng(0)
    fetched("in use")
    for number in range(400):
        for entry in cache.entries() if number % 20 == 0 else ():
            os.utime(entry.path, (now, entry.used - 7200))
        assert not fetched("in use") and fetched(str(number), random.bytes(random.integers(2000)))
        assert sum(entry.size for entry in cache.entries()) <= 100_000
    assert fetched("too large", bytes(200_000)) and sum(entry.size for entry in cache.entries()) > 70_000
    monkeypatch.setenv("FUSEWRIGHT_CACHE_SIZE", "plenty")
    with pytest.raises(fw.ArgumentError, match="FUSEWRIGHT_CACHE_SIZE is 'plenty'"):
        fetched("in use")


def test_the_command(folder, monkeypatch, capsys):
    from fusewright.cli import main

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["fusewright", "cache", *words])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or capsys.readouterr().out

    assert command() == f"{folder}\n0 files, 0 B of at most 1 GB\n"
    for number in range(5):
        fetched(str(number), bytes(968))
    (folder / "notes.so").write_text("the user's")
    assert "5 files, 5 kB" in command()
    assert command("trim") == "Removed 0 files, 0 B.\n"
    assert command("trim", "3.5kB") == "Removed 2 files, 2 kB.\n"
    assert "no size" in command("trim", "lots")
    assert command("clear") == "Removed 3 files, 3 kB.\n" and list(folder.iterdir()) == [folder / "notes.so"]
