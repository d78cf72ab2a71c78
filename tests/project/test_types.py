import subprocess
import sys

from tests.support.folders import ROOT

PROGRAM = """
import unshard

unshard.save("run/step-1", object(), background=True).result()
tensors: int = unshard.convert("a", "b", dtype="bfloat16", overwrite=True).tensors
report: unshard.LoadReport = unshard.load("a", object(), timeout=5)
try:
    unshard.open("a")
except unshard.MismatchError as error:
    names: list[str] = error.missing
unshard.conver("a", "b")  # attr-defined
unshard.convert("a", "b", overwite=True)  # call-arg
unshard.convert("a", "b", part="weights")  # arg-type
unshard.save("a", object()).result()  # attr-defined
"""
# Without these packages' own types, mypy takes seconds instead of minutes.
CONFIG = """
[mypy]
mypy_path = {source}
follow_imports = silent
no_site_packages = True
ignore_missing_imports = True
"""


def test_mypy_accepts_right_calls_and_rejects_wrong_ones(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIG.format(source=ROOT / "src"))
    said = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in said.stdout.splitlines() if ": error: " in line]
    found = {int(line.split(":")[1]): line.rpartition("[")[2].rstrip("]") for line in errors}
    lines = enumerate(PROGRAM.split("\n"), 1)
    assert found == {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}, said.stdout
