"""From triton-ascend's Linalg output to a host library."""

import platform
import re
import subprocess
from pathlib import Path

import triton.backends.ascend
from triton._C.libtriton import ir, llvm

OPT = Path(triton.backends.ascend.__file__).parent / "bishengir/bin/bishengir-opt"
PASSES = """--convert-elementwise-to-linalg --one-shot-bufferize=allow-return-allocs-from-loops
    --convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf
    --arith-expand=include-bf16=true --convert-math-to-llvm --convert-arith-to-llvm --finalize-memref-to-llvm
    --convert-func-to-llvm --convert-cf-to-llvm --reconcile-unrealized-casts"""
C_TYPES = {"i32": "int32_t", "i64": "int64_t", "f32": "float"}
_VIEW = re.compile(r"(%\w+) = memref\.reinterpret_cast %arg(\d+) .* to (memref<\d+x(\w+), .*>)$", re.MULTILINE)


def build_library(lowered, library):
    """`library` exports `run_program`; see audit.c."""
    text = re.sub(r"^#loc.*\n| loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", "", lowered, flags=re.MULTILINE)
    name, parameters = re.search(r"func\.func @(\w+)\((.*?)\) attributes", text).groups()
    parameters = re.sub(r" \{.*?\}", "", parameters)
    body = text.split("\n", 2)[2]
    assert len(_VIEW.findall(body)) == len(re.findall(r"%arg\d+ to offset", body)), "a view escapes the audit"
    body = _VIEW.sub(_audited, body)
    # A strided memref.copy would call into MLIR's runtime library.
    body = re.sub(r"memref\.copy (%\w+), (%\w+) : (.*) to (.*)", r"linalg.copy ins(\1 : \3) outs(\2 : \4)", body)
    module = (
        f"module {{\nfunc.func private @audit(index, index, index, index)\nfunc.func @{name}({parameters}) {{\n{body}"
    )

    folder = library.parent
    subprocess.run([OPT, *PASSES.split(), "-o", folder / "llvm.mlir"], input=module, text=True, check=True)
    (folder / "kernel.s").write_text(_assembly(folder / "llvm.mlir"))
    (folder / "call.c").write_text(_caller(name, re.findall(r"%arg\d+: ([^,]+)", parameters)))
    sources = [folder / "kernel.s", folder / "call.c", Path(__file__).with_name("audit.c")]
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, *sources, "-lm"], check=True)


def _audited(match):
    view, position, view_type, element = match.groups()
    return f"""{match[0]}
        {view}_p:4 = memref.extract_strided_metadata {view} : {view_type} -> memref<{element}>, index, index, index
        {view}_of = arith.constant {position} : index
        func.call @audit({view}_of, {view}_p#1, {view}_p#2, {view}_p#3) : (index, index, index, index) -> ()"""


def _assembly(path):
    context, llvm_context = ir.context(), llvm.context()
    ir.load_dialects(context)
    llvm.init_targets()
    module = llvm.to_module(ir.parse_mlir_module(str(path), context), llvm_context)
    return llvm.translate_to_asm(
        str(module), f"{platform.machine()}-unknown-linux-gnu", "generic", "", [], False, False
    )


def _caller(name, kinds):
    """C that takes a pointer to each argument. A memref goes as two pointers, an offset, a size and a stride."""
    declared, passed = [], []
    for i, kind in enumerate(kinds):
        if kind.startswith("memref"):
            declared.append("void *, void *, int64_t, int64_t, int64_t")
            passed.append(f"*(void **)a[{i}], *(void **)a[{i}], 0, 0, 1")
        else:
            declared.append(C_TYPES[kind])
            passed.append(f"*({C_TYPES[kind]} *)a[{i}]")
    return f"""#include <stdint.h>
        void {name}({", ".join(declared)});
        void call_kernel(void *const *a) {{ {name}({", ".join(passed)}); }}"""
