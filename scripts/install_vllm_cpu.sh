#!/usr/bin/env bash
# usage: install_vllm_cpu.sh VENV VLLM_VERSION TORCH_VERSION
# Builds vLLM's source package for the CPU, because its makers publish no CPU wheel on the package index.
set -euo pipefail

venv=$(realpath "$1") vllm=$2 torch=$3
flags="-std=c++20 -O1 -fPIC -fopenmp -mavx2 -mf16c -w -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3"

python=$venv/bin/python
pip() { "$python" -m pip "$1" --quiet "${@:2}"; }
where() { "$python" -c "import sysconfig; print(sysconfig.get_path('$1'))"; }

if ! grep -qsw avx2 /proc/cpuinfo || ! command -v g++ >/dev/null; then
  echo "Building vLLM for a CPU needs Linux, AVX2 and g++. Elsewhere, install it by its own guide" \
    "and give engine.python=PATH." >&2
  exit 1
fi

# vLLM's AVX2 kernels without oneDNN, which its CMake build would clone from GitHub.
compile_kernels() {
  local site compile
  site=$(where platlib)
  compile="g++ $flags -I$work -I$source/csrc -I$source/csrc/cpu -I$(where include)"
  compile+=" -I$site/torch/include -I$site/torch/include/torch/csrc/api/include"
  (cd "$source/csrc/cpu" && "$python" generate_cpu_attn_dispatch.py >/dev/null)
  sed -i 's/^#if defined(__AVX512F__) || defined(__AVX2__) || /#if 0 || /' "$source/csrc/cpu/torch_bindings.cpp"
  cd "$work"
  # Parsing torch's headers is most of each file's time, so it is done once.
  echo '#include <torch/all.h>' >torch_all.hpp
  $compile torch_all.hpp
  sed -n '/set(VLLM_EXT_SRC_AVX2/,/)/s#.*"\(csrc/.*\.cpp\)".*#\1#p' "$source/cmake/cpu_extension.cmake" |
    grep -v dnnl | xargs -P"$(nproc)" -I{} $compile -include torch_all.hpp -c "$source/{}"
  g++ -shared -fopenmp ./*.o -L"$site/torch/lib" -ltorch -ltorch_cpu -lc10 -o "$built/kernels.so"
}

# The Python half of vLLM. With no cargo on PATH its optional Rust frontend is left out.
without_kernels() { VLLM_TARGET_DEVICE=empty PATH=/usr/bin:/bin pip "$@" --no-deps --no-build-isolation; }

install_wheel() {
  pip install --no-compile "$1"/vllm-*.whl "torch==$torch" numba==0.65.0
  pip uninstall --yes triton # a dependency brings it, and vLLM would then take it for usable
}

pip install --no-compile "torch==$torch"

key=$( (cat "$0" && g++ --version && "$python" -V && ls -d "$(where platlib)"/torch-*/ | xargs basename) | sha256sum)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/meshrunner/vllm-$vllm-${key:0:12}
if [[ -d $cache ]]; then
  install_wheel "$cache"
else
  mkdir -p "$(dirname "$cache")"
  work=$(mktemp -d) built=$(mktemp -d "$cache.XXXXXX")
  trap 'rm -rf "$work" "$built"' EXIT
  source=$work/vllm-$vllm
  pip install --no-compile setuptools==78.1.1 setuptools-scm setuptools-rust wheel
  VLLM_VERSION_OVERRIDE=$vllm without_kernels download --no-binary vllm --dest "$work" "vllm==$vllm"
  tar -xzf "$source.tar.gz" -C "$work"
  compile_kernels &
  # "+cpu" in the version is how vLLM picks its platform.
  VLLM_VERSION_OVERRIDE=$vllm+cpu without_kernels wheel --wheel-dir "$built" "$source"
  install_wheel "$built"
  wait $!
  mv -T "$built" "$cache" || [[ -d $cache ]] # another clone may have finished first
fi
# vLLM picks among these names by the CPU's flags. As links they load as one library, where a second copy would abort.
package=$(where platlib)/vllm
cp --remove-destination "$cache/kernels.so" "$package/_C.abi3.so"
ln -sf _C.abi3.so "$package/_C_AVX2.abi3.so"
ln -sf _C.abi3.so "$package/_C_AVX512.abi3.so"
# Shows that the build loads. It also byte-compiles the few modules in use, where pip would take minutes over all.
env -u PYTHONDONTWRITEBYTECODE VLLM_LOGGING_LEVEL=ERROR "$python" -W ignore -c "
import vllm._C, vllm.entrypoints.llm, vllm.model_executor.models.llama, vllm.v1.worker.cpu_worker
import vllm.v1.executor.multiproc_executor, transformers.models.auto.modeling_auto"
