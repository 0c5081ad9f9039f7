"""Starts `fix` and `audit` in each Python process of a job, when it first reaches for torch.

The job's Python may be another than ours, and need not have this package installed.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
# Any of these may be the first, and imports torch from a module that `fix` has to patch.
_LIBRARIES = ("torch", "accelerate", "diffusers", "peft", "transformers")


def _make_importable() -> None:
    if "qfsdp_matrix" not in sys.modules:
        file = os.path.join(os.path.dirname(_HERE), "__init__.py")
        spec = importlib.util.spec_from_file_location("qfsdp_matrix", file)
        assert spec is not None and spec.loader is not None
        sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)


def _fix() -> None:
    from qfsdp_matrix import shardable

    shardable.enable()


def _audit() -> None:
    from qfsdp_matrix.audit import calls
    from qfsdp_matrix.startup.after_import import after_import

    folder, steps = os.environ["QFSDP_AUDIT_FOLDER"], int(os.environ["QFSDP_AUDIT_STEPS"])

    def watch(torch: object) -> None:
        try:
            from qfsdp_matrix.audit.watcher import Watcher

            Watcher(folder, steps)
        except Exception as error:  # such as a torch that is too old
            _give_up("audit", error)

    calls.install()
    after_import("torch", watch)


def _give_up(command: str, error: Exception) -> None:
    print(f"qfsdp-matrix {command} cannot act in this process: {error!r}", file=sys.stderr)


class _BeforeTorch:
    def find_spec(self, name: str, *rest: object) -> "importlib.machinery.ModuleSpec | None":
        if name not in _LIBRARIES:
            return None
        sys.meta_path.remove(self)
        starts = ("fix", "QFSDP_FIX", _fix), ("audit", "QFSDP_AUDIT_FOLDER", _audit)
        for command, variable, start in starts:
            if os.environ.get(variable):
                try:
                    _make_importable()
                    start()
                except Exception as error:  # such as a Python that is too old
                    _give_up(command, error)
        return importlib.util.find_spec(name)


sys.meta_path.insert(0, _BeforeTorch())

# Python loads only one sitecustomize, so give way to the user's own.
sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize") is None:
    sys.modules["sitecustomize"] = _ours
else:
    importlib.import_module("sitecustomize")
