# shellcheck shell=bash
# Shared functions, which the other scripts source. They print only to standard error, so that
# standard output belongs to the program.

set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

fail() {
  echo "$*" >&2
  exit 1
}

is_installed() {
  [[ $(dpkg-query --show --showformat '${db:Status-Status} ' "$1" 2>/dev/null) =~ (^| )installed ]]
}

# Installs those of the named Debian packages that are missing.
install_packages() {
  if [[ $(uname -m) != x86_64 ]] || ! command -v apt-get >/dev/null; then
    fail "These scripts need Debian on x86-64."
  fi
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
  for package; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  echo "Installing ${missing[*]}" >&2
  local install=(install --yes --no-install-recommends "${missing[@]}")
  if ((EUID != 0)); then
    sudo true 2>/dev/null ||
      fail "Installing needs root or sudo. Ask an administrator to run: apt-get ${install[*]}"
    apt=(sudo "${apt[@]}")
  fi
  # An unreachable package source must not block packages from the other sources.
  "${apt[@]}" update >&2 || echo "Continuing with the package lists that could be fetched" >&2
  "${apt[@]}" -o DPkg::Lock::Timeout=300 "${install[@]}" >&2
}

# Also installs the datasets of the examples.
install_build_dependencies() {
  install_packages binutils libc6-dev ninja-build pkgconf dataset-fashion-mnist fortunes \
    libcli11-dev libcpp-httplib-dev libdeflate-dev libdnnl-dev libeigen3-dev libfmt-dev \
    libgloo-dev libopenmpi-dev librandom123-dev libsqlite3-dev libsqlitecpp-dev libssl-dev libutf8proc-dev \
    libvalijson-dev libxxhash-dev libyaml-cpp-dev nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev
  # nvcc needs an older host compiler than GCC 16, so Debian's g++ is installed too.
  if command -v nvcc >/dev/null || [[ -n ${LOCKSTEP_FETCH_CUDA:-} ]]; then
    install_packages g++ ca-certificates python3-venv
    create_once "$root/build/cudnn-frontend" unpack_python_packages "$root/build/cudnn-frontend" \
      nvidia-cudnn-frontend==1.36.0
  fi
  use_toolchain
}

# Usage: unpack_python_packages DIRECTORY PACKAGE...
# Unpacks the packages without their dependencies.
unpack_python_packages() {
  create_venv /usr/bin/python3 "$1/venv" --no-deps --target "$1" "${@:2}"
  rm -r "$1/venv"
}

# Usage: fetch_cuda DIRECTORY CONDA_INSTALL_COMMAND...
# Installs CUDA from conda-forge. cuDNN and NCCL come from NVIDIA's wheels, which have the exact
# versions that scripts/gpu-check tests with PyTorch 2.11.
fetch_cuda() {
  "${@:2}" "$1" 'cuda-version 13.0.*' cuda-nvcc-impl cuda-driver-dev cuda-nvrtc-dev libcublas-dev
  unpack_python_packages "$1/wheels" nvidia-cudnn-cu13==9.19.0.56 nvidia-nccl-cu13==2.28.9
  mv "$1"/wheels/nvidia/*/lib/lib* "$1/lib"
  cp -r "$1"/wheels/nvidia/*/include "$1"
  rm -r "$1/wheels"
  ln -s libcudnn.so.9 "$1/lib/libcudnn.so"
  ln -s libnccl.so.2 "$1/lib/libnccl.so"
}

has_toolchain() {
  [[ $(c++ -dumpversion 2>/dev/null) =~ ^(1[6-9]|[2-9][0-9]) ]] &&
    printf '%s\n' 'cmake version 4.4' "$(cmake --version 2>/dev/null | head -n 1)" |
    sort --version-sort --check=quiet
}

# Debian's GCC and CMake are too old. Downloads GCC 16 and CMake 4.4 into build/toolchain, unless
# they are on PATH. If LOCKSTEP_FETCH_CUDA is set, always downloads them, and CUDA 13 too.
use_toolchain() {
  local directory=$root/build/toolchain cuda=${LOCKSTEP_FETCH_CUDA:-}
  if [[ -z $cuda ]] && has_toolchain; then return; fi
  install_packages ca-certificates python3-venv
  create_once "$directory" create_toolchain "$directory" "$cuda"
  PATH=$directory/bin:$PATH
  [[ -z $cuda ]] || export CUDAToolkit_ROOT=$directory/cuda
}

create_toolchain() {
  local directory=$1 cuda=$2 debian=x86_64-linux-gnu
  local fetch=("$directory/python/bin/python" "$root/scripts/fetch_packages.py")
  create_venv /usr/bin/python3 "$directory/python" 'cmake==4.4.*' py-rattler==0.30.2
  "${fetch[@]}" "$directory/gcc" 'gxx_impl_linux-64 16.*'
  [[ -z $cuda ]] || fetch_cuda "$directory/cuda" "${fetch[@]}"
  mkdir "$directory/bin"
  ln -s ../python/bin/{cmake,ctest} "$directory/bin"
  # This wrapper makes conda-forge's GCC use Debian's headers and libraries, not its own sysroot.
  printf '#!/bin/sh\nexec %q %s "$@"\n' "$directory/gcc/bin/x86_64-conda-linux-gnu-g++" \
    "--sysroot=/ -idirafter /usr/include/$debian -B/usr/lib/$debian" >"$directory/bin/c++"
  chmod +x "$directory/bin/c++"
}

install_test_dependencies() {
  install_build_dependencies
  install_packages libgmock-dev libgtest-dev librapidcheck-dev
}

# Usage: configure PRESET, and build PRESET, with a preset of CMakePresets.json.
configure() {
  cmake -S "$root" --preset "$1" --log-level=WARNING >/dev/null
}

build() {
  configure "$1"
  (cd "$root" && cmake --build --preset "$1") >&2
}

# Usage: make_debian_root CODE_NAME DIRECTORY_OR_ARCHIVE [MMDEBSTRAP_OPTION]...
# Creates a root file system that uses the APT settings and the CA certificates of this machine.
make_debian_root() {
  local certificates=/etc/ssl/certs/ca-certificates.crt settings
  settings=$(apt-config dump Acquire::{http,https,Check-Date,Check-Valid-Until})
  mmdebstrap --quiet --variant=apt --aptopt="$settings" --include=ca-certificates \
    --customize-hook="upload $certificates $certificates" "${@:3}" "$1" "$2"
}

# Prints the shared libraries that programs load, except those of the C library's package.
list_shared_libraries() {
  ldd "$@" | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -vxFf <(dpkg-query --listfiles libc6:amd64)
}

# Usage: run_unit_tests BUILD_DIRECTORY [CTEST_OPTION]...
run_unit_tests() {
  ctest --output-on-failure --no-tests=error --parallel "$(nproc)" --test-dir "$@"
}

# Usage: create_once DIRECTORY COMMAND...
# Runs COMMAND to create DIRECTORY, unless the same COMMAND has already completed.
create_once() {
  local directory=$1
  shift
  mkdir -p "$(dirname "$directory")"
  (
    flock 9
    if [[ $(cat "$directory/created-by" 2>/dev/null) != "$*" ]]; then
      rm -rf "$directory"
      "$@" >&2 9>&-
      echo "$*" >"$directory/created-by"
    fi
  ) 9>"$directory.lock"
}

# Prints the path of an interpreter that has the tools below on top of the tests' own packages.
get_tools_python() {
  local directory=$root/build/python-tools python
  # The versioned name makes create_once reinstall the tools for a newer interpreter.
  python=$("$root/scripts/python" -c 'import sys; print(f"{sys.prefix}/bin/python3.{sys.version_info[1]}")')
  create_once "$directory" create_venv "$python" "$directory" \
    grafana-foundation-sdk==0.0.21 mypy==2.5.0 py-rattler==0.30.2 ruff==0.17.8 schemathesis==4.32.5 \
    types-psutil==7.2.2.20261223 types-PyYAML==6.0.12.20261230
  echo "$directory/bin/python"
}

# Usage: create_venv PYTHON DIRECTORY PIP_ARGUMENT...
# The venv also sees the site packages of PYTHON.
create_venv() {
  "$1" -m venv --system-site-packages "$2"
  "$2/bin/python" -m pip install --quiet --disable-pip-version-check "${@:3}"
}
