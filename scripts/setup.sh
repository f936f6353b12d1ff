# Sourced by the other scripts, in the checkout's root. Each step is skipped when it is up to date.

fail() {
  echo "error: $*" >&2
  exit 1
}

make_venv() {
  if [ ! -x .venv/bin/pip ]; then
    local python
    for python in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11 ""; do
      [ -n "$python" ] || fail "Python 3.11 or newer is needed; install it, or name it in \$PYTHON"
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null && break
    done
    "$python" -m venv .venv || fail "cannot make .venv; on Debian, install python3-venv and python3-dev"
  fi
  export PATH="$PWD/.venv/bin:$PATH"
}

# install_project NAME TARGET [PIP OPTIONS]: again whenever the core or the dependencies change.
install_project() {
  local stamp=".venv/$1.installed" target=$2 state
  shift 2
  state=$(find engine_core CMakeLists.txt pyproject.toml constraints.txt -type f -exec cksum {} + | sort | cksum)
  [ "$(cat "$stamp" 2> /dev/null)" != "$state" ] || return 0
  command -v "${CXX:-c++}" > /dev/null || fail "a C++ compiler is needed; on Debian, install g++"
  echo "Installing into .venv and compiling the core. That takes a few minutes, once." >&2
  pip install --quiet --constraint constraints.txt --editable "$target" "$@"
  echo "$state" > "$stamp"
}

# debian_tool PROGRAM PACKAGE
debian_tool() {
  PATH="$PATH:/usr/sbin" command -v "$1" > /dev/null && return
  command -v apt-get > /dev/null || fail "the tests need $1; install it and put it on PATH"
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  echo "Installing Debian's $2." >&2
  [ -n "${apt_updated:-}" ] || $sudo apt-get update -qq
  apt_updated=1
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$2" > /dev/null
}

# conda_install NAME=VERSION...: into build/tools.
conda_install() {
  local conda verb=create
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    fail "the tests need $*; install micromamba, which fetches them, or put them on PATH"
  [ ! -d build/tools/conda-meta ] || verb=install
  echo "Installing conda-forge's $* into build/tools." >&2
  "$conda" "$verb" --yes --quiet --prefix "$PWD/build/tools" --override-channels -c conda-forge "$@"
}

# conda_tools NAME=VERSION...: those whose program is not on PATH.
conda_tools() {
  local wanted missing=()
  for wanted in "$@"; do
    PATH="$PATH:build/tools/bin" command -v "${wanted%=*}" > /dev/null || missing+=("$wanted")
  done
  [ ${#missing[@]} = 0 ] || conda_install "${missing[@]}"
}

put_nvcc_on_path() {
  export PATH="$PATH:/usr/local/cuda/bin:$PWD/build/tools/bin"
  command -v nvcc > /dev/null || conda_install cuda-nvcc-impl=13.0 cuda-cudart-static=13.0
}
