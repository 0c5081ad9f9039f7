"""`doctor` really imports each backend, and really runs the control."""

import os

from product import program


def test_it_tells_what_runs_from_what_is_broken(tmp_path):
    for name in ("torchao", "modelopt", "hqq", "optimum"):  # which also spares their slow imports
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('a broken {name}')")
    printed = program("doctor", env=os.environ | {"PYTHONPATH": str(tmp_path)}).stdout
    sections = {section.split()[0]: section for section in printed.split("\n\n")}
    assert "a step on 2 ranks: pass" in sections["control"]
    assert "can run int8 nf4" in sections["bitsandbytes"]
    assert "it fails to import: ImportError: a broken torchao" in sections["torchao"]
