"""check_gpu.py, with stand-ins for the programs that it runs. They act as on a healthy GPU unless
a test says otherwise. `cargo test -p xtask` runs this, and names the bundle's scripts in BUNDLE.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

GROUPS = ("contractions", "gradients", "movement", "reductions", "training")

NUMERIC = f"""
import json, os, signal, sys, time
tests = [group + "::" + name for group in {GROUPS} for name in ("first", "second")]
if "--list" in sys.argv:
    sys.exit(print("\\n".join(test + ": test" for test in tests)))
chosen = [test for test in tests if test in sys.argv] or tests
with open("calls", "a") as file:
    print(json.dumps([chosen, dict(os.environ)]), file=file)
if os.environ.get("STOP_AT") in chosen:
    with open("pid", "w") as file:
        file.write(str(os.getpid()))
    while '"contractions"' not in open("results.json").read():
        time.sleep(0.01)
    os.kill(os.getppid(), signal.SIGTERM)
    signal.pause()
passed = 0
# A fault is sticky.
while passed < len(chosen) and chosen[passed] != os.environ.get("FAULT_AT"):
    passed += 1
print(f"test result: {{'ok' if passed == len(chosen) else 'FAILED'}}. {{passed}} passed")
sys.exit(101 * (passed < len(chosen)))
"""

SANITIZER = """
import os, subprocess, sys
words = sys.argv[1:]
options = {}
while words[0].startswith("--"):
    options[words[0]], words = words[1], words[2:]
if "SANITIZER_SAYS" in os.environ:
    print("=========", os.environ["SANITIZER_SAYS"])
    sys.exit("-c" not in words)
if "-c" in words:
    sys.exit()
status = subprocess.run(words).returncode
if options.get("--report-api-errors") != "no" and any("movement" in word for word in words):
    sys.exit("========= Program hit CUDA_ERROR_OUT_OF_MEMORY (error 2)")
sys.exit(status)
"""

MEASURE = """
import json, sys
from .results import NAMES
record = {"right": True, "error": 0, "kernels": [], "bytes": 1}
record.update(tenfuse_us=2, eager_us=4)
with open(sys.argv[3], "a") as file:
    for name in NAMES:
        print(json.dumps([name, {**record, "compiled_us": 3 if "BERT" in name else 1}]), file=file)
"""

CHECKS = """
import json, os, signal, sys
stage, found = sys.argv[1], {}
found[stage] = {"right": stage != os.environ.get("WRONG_AT")}
if stage == "tiles":
    times = {"128x128": 10, "128x64": 20, "128x32": 40, "64x64": 8, "32x32": 50}
    found["f32 large"] = {"right": True, "candidates": dict(times)}
    del times["128x128"]
    found["f16 large"] = {"right": True, "candidates": {**times, "cuBLASLt": 5}}
with open(sys.argv[3], "a") as file:
    for pair in found.items():
        print(json.dumps(pair), file=file)
print(os.environ.get("SAYS", ""))
if stage == os.environ.get("HANG_AT"):
    signal.pause()
sys.exit(stage == os.environ.get("CRASH_AT"))
"""

TENFUSE = "import os; print('cuda  available  A GPU' + os.environ.get('WITH', ', and cuBLASLt'))"


class CheckGpu(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.bundle = self.folder / "bundle"
        shutil.copytree(os.environ["BUNDLE"], self.bundle)
        programs = {"numeric": NUMERIC, "compute-sanitizer": SANITIZER}
        for name, source in programs.items():
            (self.bundle / name).write_text(f"#!{sys.executable} -S\n{source}")
            (self.bundle / name).chmod(0o755)
        (self.bundle / "torch.py").touch()
        (self.bundle / "gpu/measure.py").write_text(MEASURE)
        (self.bundle / "gpu/checks.py").write_text(CHECKS)
        (self.bundle / "tenfuse.py").write_text(TENFUSE)

    def check(self, *options: str, **variables: str) -> int:
        words = [sys.executable, str(self.bundle / "check_gpu.py"), *options]
        environment = {"PATH": str(self.bundle), **variables}
        ran = subprocess.run(words, cwd=self.folder, env=environment, stdout=subprocess.DEVNULL)
        return ran.returncode

    def stages(self, path: str = "results.json") -> Any:
        return self.results(path)["stages"]

    def results(self, path: str = "results.json") -> Any:
        return json.loads((self.folder / path).read_text())

    def calls(self) -> list[Any]:
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]

    def test_a_healthy_gpu_passes_every_stage(self) -> None:
        self.assertEqual(self.check("--out", "new/folder"), 0)
        results = [stage["result"] for stage in self.stages("new/folder/results.json").values()]
        self.assertEqual(results, ["passed"] * 10)
        self.assertEqual(os.listdir(self.folder / "new/folder"), ["results.json"])
        for _, variables in self.calls():
            self.assertEqual(variables["TENFUSE_TEST_TARGETS"], "cuda")
            self.assertEqual(variables["TENFUSE_TEST_GRADIENT_SEEDS"], "0..2")

    def test_each_model_is_judged_against_torch_compile(self) -> None:
        self.assertEqual(self.check("--stage", "eager", "--stage", "compiled"), 0)
        goals = self.results()["goals"]
        self.assertIs(goals["BERT-base at batch 1 beats torch.compile"], True)
        self.assertIs(goals["ResNet-50 at batch 1 beats torch.compile"], False)

    def test_the_sweep_gives_lines_that_the_source_has(self) -> None:
        self.assertEqual(self.check("--stage", "tiles"), 0)
        speeds = "[[1.0, 1.0], [0.5, 1.0], [0.25, 0.5], [1.25, 2.5], [0.2, 0.4]]"
        lines = {
            "tiling.rs": f"const SPEEDS: [[f64; 2]; 5] = {speeds};",
            "plain.rs": "const GAIN: f64 = 4.00;",
        }
        self.assertEqual(self.results()["defaults"], lines)
        for file, line in lines.items():
            source = Path(__file__).parents[2] / "backend-cuda/src/contractions" / file
            self.assertIn(line.partition("=")[0], source.read_text())

    def test_a_wrong_answer_a_crash_or_a_refusal_of_cublaslt_fails_the_run(self) -> None:
        says = "tenfuse: using its own kernels in place of cuBLASLt"
        for fault in ({"WRONG_AT": "cublaslt"}, {"CRASH_AT": "cublaslt"}, {"SAYS": says}):
            self.assertEqual(self.check("--stage", "cublaslt", **fault), 1)
            self.assertEqual(self.stages()["cublaslt"]["result"], "failed")
        self.assertEqual(self.check("--stage", "cublaslt", WITH=""), 0)
        self.assertEqual(self.stages()["cublaslt"]["result"], "skipped")

    def test_a_stage_that_does_not_end_fails_only_a_rehearsal(self) -> None:
        for more, status in (([], 0), (["--rehearse"], 1)):
            options = ["--stage", "training", "--seconds", "5", "--out", ".", *more]
            self.assertEqual(self.check(*options, HANG_AT="training"), status)
            self.assertEqual(self.stages()["training"]["result"], "out of time")

    def test_a_sticky_fault_costs_one_group(self) -> None:
        self.assertEqual(self.check("--output", "named.json", FAULT_AT="gradients::first"), 1)
        groups = self.stages("named.json")["numeric"]["groups"]
        passed = {name: group["passed"] for name, group in groups.items()}
        self.assertEqual(passed, {**dict.fromkeys(GROUPS, 2), "gradients": 0})

    def test_a_run_that_is_ended_leaves_its_results_and_no_process(self) -> None:
        self.assertEqual(self.check("--seconds", "120", STOP_AT="training::first"), 143)
        stage = self.stages()["numeric"]
        self.assertEqual(stage["result"], "running")
        self.assertEqual(stage["groups"]["contractions"]["result"], "passed")
        with self.assertRaises(ProcessLookupError):
            os.kill(int((self.folder / "pid").read_text()), 0)

    def test_a_sanitizer_that_refuses_the_device_is_skipped(self) -> None:
        self.assertEqual(self.check(SANITIZER_SAYS="Error: Device not supported."), 0)
        self.assertEqual(self.stages()["memcheck"]["result"], "skipped")

    def test_a_fault_that_the_sanitizer_finds_fails_the_run(self) -> None:
        self.assertEqual(self.check(SANITIZER_SAYS="Invalid __global__ write of size 4"), 1)
        self.assertEqual(self.stages()["memcheck"]["result"], "failed")

    def test_a_rehearsal_runs_every_group_somewhere_and_keeps_no_figures(self) -> None:
        self.assertEqual(self.check("--rehearse"), 0)
        on_cpu = [tests[0] for tests, env in self.calls() if env["TENFUSE_TEST_TARGETS"] == "cpu"]
        self.assertEqual(sorted(on_cpu), [f"{group}::first" for group in GROUPS])
        self.assertFalse((self.folder / "results.json").exists())


if __name__ == "__main__":
    unittest.main()
