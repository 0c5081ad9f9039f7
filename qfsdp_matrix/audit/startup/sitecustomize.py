"""Starts the audit in each Python process of a job, once that process has imported torch.

The job's Python may be another than ours, so the audit is loaded by its path.
"""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


def _start() -> None:
    if folder := os.environ.get("QFSDP_AUDIT_FOLDER"):
        spec: Any = importlib.util.spec_from_file_location("_audit", _HERE.parent / "__init__.py")
        sys.modules[spec.name] = audit = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(audit)
        audit.watch(folder, int(os.environ["QFSDP_AUDIT_STEPS"]))


class _AfterTorch:
    def find_spec(self, name: str, *rest: Any) -> Any:
        if name != "torch":
            return None
        others = (f.find_spec(name, *rest) for f in sys.meta_path if f is not self)
        spec = next(filter(None, others), None)
        if spec is not None:
            self._then_start(spec.loader)
        return spec

    def _then_start(self, loader: Any) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            sys.meta_path.remove(self)
            loader.exec_module(module)
            try:
                _start()
            except Exception as error:  # such as a torch that is too old
                print(f"qfsdp-matrix audit cannot watch this process: {error!r}", file=sys.stderr)

        loader.exec_module = exec_module


sys.meta_path.insert(0, _AfterTorch())

# Python loads only one sitecustomize, so give way to the user's own.
sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
_ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize") is None:
    sys.modules["sitecustomize"] = _ours
else:
    importlib.import_module("sitecustomize")
