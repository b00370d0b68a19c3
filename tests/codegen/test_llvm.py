import ctypes

import pytest
from llvmlite.binding import ffi

from gearline import InternalError
from gearline.codegen.llvm import assembly, compile_module
from gearline.system.cpus import host_architecture
from gearline.target import find_target
from tests.runtime.toy import in_new_process

MULTIPLY_ADD = """
define void @f(ptr %p) "min-legal-vector-width"="512" {
  %variable = alloca <16 x float>
  %x = load <16 x float>, ptr %p, align 4
  store <16 x float> %x, ptr %variable
  %y = load <16 x float>, ptr %variable
  %z = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %y, <16 x float> %y, <16 x float> %y)
  store <16 x float> %z, ptr %p, align 4
  ret void
}
"""
INLINE = 'define void @f() { call void asm sideeffect "nop", ""()  ret void }'


@pytest.mark.parametrize(
    ("name", "expected"), [("x86-64-v2", "mulps"), ("x86-64-v3", "%ymm"), ("x86-64-v4", "%zmm"), ("aarch64", "fmla")]
)
def test_code_uses_the_targets_vectors_and_keeps_variables_in_registers(name, expected):
    text = assembly(MULTIPLY_ADD, find_target(name))
    assert expected in text
    assert "%rsp" not in text
    assert "[sp" not in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ndefine nonsense", "(?s)cannot parse.*:2:"),
        ("define i32 @f() { %a = add i32 %a, 1  ret i32 %a }", "not valid"),
    ],
)
def test_bad_ir_is_an_internal_error(text, message):
    with pytest.raises(InternalError, match=message):
        compile_module(text, find_target("host"))


def test_inline_assembly_compiles_for_this_architecture_only():
    assert compile_module(INLINE, find_target("host")).startswith(b"\x7fELF")
    other = find_target("x86-64" if host_architecture() == "aarch64" else "aarch64")
    with pytest.raises(InternalError, match="another architecture"):
        compile_module(INLINE, other)
    assert compile_module(INLINE.replace("nop", ""), other).startswith(b"\x7fELF")


@pytest.mark.linux
def test_a_child_forked_during_a_compile_can_compile():
    script = f"""
import os, signal, threading
from gearline.codegen.llvm import compile_module
from gearline.target import find_target

def compile_one():
    compile_module({MULTIPLY_ADD!r}, find_target("host"))

busy = threading.Thread(target=lambda: [compile_one() for _ in range(100)])
busy.start()
for _ in range(5):
    if not os.fork():
        signal.alarm(20)
        compile_one()
        os._exit(0)
    print(os.wait()[1], flush=True)
"""
    assert in_new_process(script).split() == ["0"] * 5


def test_code_is_emitted_outside_llvmlites_global_lock(monkeypatch):
    """That takes llvmlite's private `_cfn`. Its public `emit_object` would let only one thread compile at a time."""
    wrapper, locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory, []
    emit = wrapper._cfn
    assert isinstance(emit, ctypes._CFuncPtr)
    monkeypatch.setattr(wrapper, "_cfn", lambda *args: locked.append(ffi.lib._lock._lock._is_owned()) or emit(*args))
    assert compile_module(MULTIPLY_ADD, find_target("host")).startswith(b"\x7fELF")
    assert locked == [False]
