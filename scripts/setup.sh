# shellcheck shell=bash
# Sourced by the other scripts, in the checkout's root. Each step is skipped when it is up to date.

fail() {
  echo "error: $*" >&2
  exit 1
}

[ "$(uname -s)" = Linux ] || fail "Bellpull runs on Linux (x86-64 or 64-bit Arm), not on $(uname -s).
On macOS, use Docker. On Windows, use WSL 2 or Docker. See docs/installing.md."

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
  command -v apt-get > /dev/null || fail "install what Debian calls $*, and run this again"
  echo "Installing $* with apt." >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" \
    > /dev/null
}

# debian_tools PROGRAM[:PACKAGE]...: those that are not on PATH.
debian_tools() {
  local wanted missing=()
  for wanted in "$@"; do
    PATH="$PATH:/usr/sbin" command -v "${wanted%:*}" > /dev/null || missing+=("${wanted#*:}")
  done
  [ ${#missing[@]} != 0 ] || return 0
  apt_install "${missing[@]}"
  # Debian starts a server that it installs, on every interface. The tests start their own.
  for wanted in "${missing[@]}"; do
    if systemctl is-active --quiet "$wanted" 2> /dev/null; then
      as_root systemctl disable --now "$wanted"
    fi
  done
}

# once STAMP STATE COMMAND...: runs the command, unless it has succeeded with this state before.
once() {
  local stamp=$1 state=$2
  shift 2
  [ "$(cat "$stamp" 2> /dev/null)" != "$state" ] || return 0
  "$@"
  echo "$state" > "$stamp"
}

run_pip() {
  echo "Installing $* into .venv." >&2
  # The core is left to build_core, which compiles only what has changed.
  SKBUILD_WHEEL_CMAKE=false SKBUILD_WHEEL_PLATLIB=true \
    pip install --quiet --constraint constraints.txt "$@"
}

# pip_install NAME PIP_ARGUMENTS...
pip_install() {
  once ".venv/$1.installed" "$* $(cksum pyproject.toml constraints.txt)" run_pip "${@:2}"
}

# pip_install_tools EXTRAS: the project, with these of its extras.
pip_install_tools() {
  # Most of torch's modules are never imported, so each is compiled when it first is, and kept.
  unset PYTHONDONTWRITEBYTECODE
  pip_install "$1" --no-compile --editable ".[$1]"
}

make_venv() {
  if [ ! -x .venv/bin/pip ]; then
    local python version
    for python in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11 ""; do
      [ -n "$python" ] || fail "Python 3.11 or newer is needed; install it, or name it in \$PYTHON"
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null && break
    done
    # Debian leaves both of these out of its python3.
    if ! "$python" -c 'import ensurepip, os, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")' 2> /dev/null; then
      version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
      apt_install "python$version-venv" "python$version-dev" ca-certificates
    fi
    "$python" -m venv .venv
  fi
  export PATH="$PWD/.venv/bin:$PATH"
}

# conda_tools NAME SPEC...: into build/tools/NAME.
conda_tools() {
  pip_install conda py-rattler
  once "build/tools/$1.installed" "$*" python scripts/conda_install.py "build/tools/$1" "${@:2}"
}

put_nvcc_on_path() {
  export PATH="$PATH:/usr/local/cuda/bin"
  command -v nvcc > /dev/null || conda_tools cuda cuda-nvcc-impl=13.0 cuda-cudart-static=13.0
  export PATH="$PATH:$PWD/build/tools/cuda/bin"
}

# configure FOLDER CMAKE_ARGUMENTS...
configure() {
  cmake -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE="$PWD/.venv/bin/python" -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" \
    "${@:2}" > /dev/null
}

# build_core TARGET [CMAKE_ARGUMENTS...]: starts the compiler, which runs beside the downloads that
# follow until wait_for_core. Its libraries go where the editable install looks for them.
build_core() {
  command -v "${CXX:-c++}" > /dev/null || fail "a C++20 compiler is needed; on Debian, install g++"
  pip_install build cmake ninja nanobind
  local options=(-DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/services/bellpull" "${@:2}")
  [ -z "${BELLPULL_WERROR:-}" ] || options+=(-DBELLPULL_WERROR="$BELLPULL_WERROR")
  [ -d build/core ] || echo "Compiling the core. That takes a few minutes, once." >&2
  once build/core/configured "${options[*]} $(command -v nvcc || true)" \
    configure build/core "${options[@]}"
  ninja -C build/core --quiet "$1" >&2 &
  compiler=$!
  trap 'kill $compiler 2> /dev/null' EXIT
}

wait_for_core() {
  wait "$compiler" || fail "the core did not compile; it needs GCC 12 or a newer C++20 compiler"
  trap - EXIT
}
