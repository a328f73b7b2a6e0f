"""The files of a GPU kernel's compilation."""

from pathlib import Path

from triton.compiler import CompiledKernel


def write_stages(kernel: CompiledKernel, assembly: str, binary: str, directory: Path) -> Path:
    """`assembly` and `binary` name the vendor's last two stages. Gives the binary's path."""
    directory.mkdir(parents=True, exist_ok=True)
    for stage in ("ttir", "ttgir", "llir", assembly):
        (directory / f"{kernel.name}.{stage}").write_text(kernel.asm[stage], encoding="utf-8")
    path = directory / f"{kernel.name}.{binary}"
    path.write_bytes(kernel.asm[binary])
    return path
