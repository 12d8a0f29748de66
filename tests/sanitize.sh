#!/usr/bin/env bash
# Runs the GPU kernel tests under compute-sanitizer, each file and tool side by side.
# Their arrays are allocations of their own, with gaps between, so that an access past an end can be seen.
# Only our kernels are watched, since racecheck finds fault with the peers' kernels that some tests compare with.
# PyTorch's 16-bit attention runs on the CPU instead, since it can fault under racecheck even when it is not watched.
# racecheck leaves out the tests of several gigabytes, which it cannot finish in minutes. memcheck runs them.
set -uo pipefail
export TESTS_ARE_SANITIZED=1
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
logs=$(mktemp -d)
for tool in memcheck racecheck; do
  marks=gpu
  [ "$tool" = memcheck ] || marks="gpu and not huge"
  for file in ops/test_elementwise ops/test_reductions ops/test_indexing plan/test_plans fusion/test_fuzz schedule/test_schedule schedule/test_schedule_faults \
    ops/test_scans ops/test_gradients schedule/test_patterns templates/test_matmul templates/test_conv templates/test_attention templates/test_attention_fp8 templates/test_attention_fuzz \
    templates/test_gemv templates/test_decode templates/test_scan templates/test_sort templates/test_grouped ops/test_grouping cudnn/test_nodes cudnn/test_attention; do
    (
      compute-sanitizer --tool "$tool" --padding 65536 --kernel-name kns=fused_ --error-exitcode 1 "$python" -m pytest -m "$marks" -p no:cacheprovider "tests/$file.py" \
        -k "not whole_range and not drift and not torch_compile and not names_the_failure" >"$logs/$tool.${file/\//.}" 2>&1 || touch "$logs/failed"
      echo "$tool $file: $(tail -n 2 "$logs/$tool.${file/\//.}" | tr '\n' ' ')"
    ) &
  done
done
wait
[ ! -e "$logs/failed" ] || { echo "see $logs"; exit 1; }
