"""The choice of device, `weft doctor`, and the GPU machine's script, all on a machine that shows no GPU."""

import os
import re
import subprocess
import sys

import pytest
from harness import ROOT, SMOL, TIMEOUT, Server, refusal, weft

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

# A driver with one H100, on which nothing can run.
DRIVER = """
#include <string.h>
extern "C" {
int cuInit(unsigned) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int, int) { strcpy(name, "Mock H100"); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { *value = attribute == 75 ? 9 : 0; return 0; }
}
"""


@pytest.fixture
def driver(tmp_path):
    def install(status=0, version=13000):
        command = ["c++", "-shared", "-fPIC", f"-DSTATUS={status}", f"-DVERSION={version}", "-xc++", "-"]
        subprocess.run([*command, "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True)
        (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
        return {"LD_LIBRARY_PATH": str(tmp_path)}

    return install


def rows(table):
    return [re.split(r" {2,}", line.strip()) for line in table.splitlines()[1:]]


def test_device_cuda_without_a_gpu_is_an_error():
    assert "--device cuda needs a GPU, and " in refusal(SMOL, "--device=cuda", env=NO_GPU)


def test_auto_says_what_it_chose_and_why(driver):
    with Server(env=driver(status=100)) as server:
        assert "running on the CPU, because the NVIDIA driver shows this process no GPU, with the " in server.log


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        ({"status": 803}, [], "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"version": 12040}, [], "supports CUDA 12.4, and libtorch needs 13.0"),
        ({}, [], "cannot use GPU 0 (Mock H100, compute 9.0)"),
        ({}, ["--workers=2", "--tp=3"], "--workers 2 with --tp 3 needs 6 GPUs, and the driver shows 1"),
    ],
)
def test_a_machine_with_a_gpu_never_falls_back_to_its_cpu(driver, fault, flags, message):
    assert message in refusal(SMOL, *flags, env=driver(**fault))


def test_doctor_lists_libraries_device_and_kernels():
    result = weft("doctor", env=NO_GPU)
    results = {check: outcome for check, outcome, _ in rows(result.stdout)}
    assert result.returncode == 0 and set(results.values()) == {"ok"}, result.stdout
    assert {"libtorch", "NVRTC", "NCCL", "device", "CPU, bf16: attention", "CPU, f32: sampling"} <= results.keys()


def test_doctor_fails_on_a_gpu_that_does_not_work(driver):
    result = weft("doctor", env=driver())
    results = {check: outcome for check, outcome, _ in rows(result.stdout)}
    assert result.returncode == 1, result.stderr
    assert (results["NCCL"], results["device"], results["NCCL group"]) == ("ok", "FAILED", "FAILED")


@pytest.fixture
def bundle(tmp_path):
    subprocess.run([ROOT / "scripts/gpu-bundle.sh", tmp_path], check=True)
    return tmp_path


def run_script(bundle, *flags):
    # On tiny shapes, more threads only spin, and take minutes if the machine is busy.
    env = {**os.environ, **NO_GPU, "OMP_NUM_THREADS": "1", "WEFT_THREADS": "1"}
    command = [sys.executable, bundle, *flags]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    stages, speeds = map(rows, result.stdout.split("\n\n"))
    return result, {stage: outcome for stage, outcome, *_ in stages}, speeds


def test_the_bundle_passes_on_the_cpu_without_the_libtorch_it_was_built_with(bundle):
    assert sum(file.stat().st_size for file in bundle.iterdir()) < 60 << 20
    binary = (bundle / "weft").read_bytes()
    (bundle / "weft").write_bytes(binary.replace(b"/site-packages/torch/lib\0", b"/site-packages/gone_/lib\0"))
    assert subprocess.run([bundle / "weft", "--version"], env={}, capture_output=True).returncode == 127

    result, stages, speeds = run_script(bundle, "--device=cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [stage for stage, outcome in stages.items() if outcome != "ok"] == ["NCCL group", "two ranks over NCCL"]
    assert len(stages) == 13 and len(speeds) == 4 and not any("-" in row for row in speeds), result.stdout


def test_the_script_goes_on_after_failed_stages_and_past_its_deadline(bundle):
    result, stages, speeds = run_script(bundle, "--seconds=1")
    assert result.returncode == 1
    assert stages.pop("two ranks over NCCL") == "skipped" and set(stages.values()) == {"FAILED"}
    assert len(stages) == 14 and len(speeds) == 12
