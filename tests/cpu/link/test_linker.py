import ctypes
import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gearline import InternalError
from gearline.codegen.llvm import compile_module
from gearline.cpu.link.linker import ALLOWED_IMPORTS, link
from gearline.program.record import Image
from gearline.runtime.image import LoadedImage
from gearline.system import host_system
from gearline.target import find_target
from tests.runtime.toy import toy_program

# Between them these call and take addresses across objects, call libm, jump through a table, and read constants of
# several sizes from beyond the first page.
LIBRARY = """
@padding = constant [5000 x i8] zeroinitializer
@table = constant [2 x double] [double 100.0, double 200.0]
define double @twice(double %x) { %y = fmul double %x, 2.0  ret double %y }
define double @apply(ptr %f, double %x) { %y = call double %f(double %x)  ret double %y }
define double @choose(i32 %i, double %x) {
  switch i32 %i, label %a [i32 1, label %b  i32 2, label %c  i32 3, label %d  i32 4, label %e  i32 5, label %f
    i32 6, label %b  i32 7, label %c  i32 8, label %d  i32 9, label %e  i32 10, label %f  i32 11, label %b
    i32 12, label %c  i32 13, label %d  i32 14, label %e]
a: %ra = call double @sin(double %x)  ret double %ra
b: %rb = call double @cos(double %x)  ret double %rb
c: %rc = tail call double @erf(double %x)  ret double %rc
d: %rd = fmul double %x, 0.123  ret double %rd
e: %re = fdiv double %x, 0.456  ret double %re
f: ret double %x
}
declare double @sin(double)
declare double @cos(double)
declare double @erf(double)
"""
MAIN = """
@table = external constant [2 x double]
declare double @twice(double)
declare double @apply(ptr, double)
declare double @choose(i32, double)
declare double @exp(double)
define double @gearline_run(double %x) {
  %i = fptosi double %x to i32
  %a = call double @apply(ptr @twice, double %x)
  %b = call double @apply(ptr @exp, double %x)
  %c = call double @choose(i32 %i, double %x)
  %d = load double, ptr getelementptr (double, ptr @table, i64 1)
  %v0 = insertelement <4 x double> poison, double %a, i32 0
  %v1 = insertelement <4 x double> %v0, double %b, i32 1
  %v2 = insertelement <4 x double> %v1, double %c, i32 2
  %v3 = insertelement <4 x double> %v2, double %d, i32 3
  %scaled = fmul <4 x double> %v3, <double 1.5, double 2.5, double 3.5, double 4.5>
  %sum = call double @llvm.vector.reduce.fadd.v4f64(double 0.0, <4 x double> %scaled)
  ret double %sum
}
"""
EXPECTED = pytest.approx(4 * 1.5 + math.exp(2) * 2.5 + math.erf(2) * 3.5 + 200 * 4.5, rel=1e-14)


def linked(modules, name="host"):
    target = find_target(name)
    return link([compile_module(text, target) for text in modules], target)


def test_linked_code_runs():
    image = linked([MAIN, LIBRARY])
    assert set(image.symbols) == {"gearline_run", "twice", "apply", "choose"}
    assert set(image.imports) == {"sin", "cos", "erf", "exp"}
    loaded = LoadedImage(toy_program(image=image))
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(loaded.function("gearline_run"))(2.0) == EXPECTED


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)
@pytest.mark.parametrize("modules", [[MAIN, LIBRARY], [LIBRARY, MAIN]], ids=["forwards", "backwards"])
def test_linked_code_runs_on_aarch64(tmp_path, modules):
    image = linked(modules, "aarch64")
    (tmp_path / "image").write_bytes(image.code)
    source = Path(__file__).with_name("run_image.c")
    subprocess.run(["aarch64-linux-gnu-gcc", source, "-o", tmp_path / "run"], check=True)
    arguments = [tmp_path / "image", image.symbols["gearline_run"], *sum(image.imports.items(), ())]
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "run", *map(str, arguments)]
    assert float(subprocess.check_output(command)) == EXPECTED


def test_every_allowed_import_exists_here():
    imports = {name: 8 * number for number, name in enumerate(ALLOWED_IMPORTS[host_system()])}
    program = replace(toy_program(), image=Image(bytes(8 * len(imports)), {"gearline_run": 0}, imports))
    loaded = LoadedImage(program)
    assert all((ctypes.c_size_t * len(imports)).from_address(loaded.address))


@pytest.mark.parametrize("name", ["x86-64-v3", "aarch64"])
@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["declare void @abort()  define void @f() { call void @abort()  ret void }"], "may not import: abort"),
        (["@counter = global i64 0"], "writable data"),
        (["define void @f() { ret void }  @table = constant ptr @f"], "writable data"),
        (["define void @f() { ret void }"] * 2, "Two objects define the symbol 'f'"),
    ],
)
def test_what_an_image_cannot_hold_is_refused(name, modules, message):
    with pytest.raises(InternalError, match=message):
        linked(modules, name)


def test_objects_must_be_for_the_target():
    with pytest.raises(InternalError, match="for aarch64 cannot be linked for x86_64"):
        link([compile_module(LIBRARY, find_target("aarch64"))], find_target("x86-64"))
    with pytest.raises(InternalError, match="not a 64-bit ELF object"):
        link([b"nonsense"], find_target("x86-64"))
