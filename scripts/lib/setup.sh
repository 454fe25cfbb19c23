# shellcheck shell=bash
# What the scripts share: finding the source tree, and installing what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
  say "$@"
  exit 1
}

is_installed() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }

# Most cluster users have a sudo that would ask for a password and then refuse.
can_be_root() {
  [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null ||
    { command -v sudo >/dev/null && [[ " $(id -Gn) " =~ \ (sudo|wheel|admin)\  ]]; }
}

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "that needs root, and there is no sudo; ask an administrator, or see 'Without root' in docs/building.md"
  fi
}

refresh_package_lists() {
  [ -z "${lists_are_fresh:-}" ] || return 0
  command -v apt-get >/dev/null ||
    die "this is not Debian or Ubuntu; install what docs/building.md lists, then run scripts/build"
  say "refreshing the package lists with apt-get update"
  as_root apt-get update -qq
  lists_are_fresh=1
}

# Recommended packages are left out because some of them are services.
install_packages() {
  local missing=() package
  for package in "$@"; do is_installed "$package" || missing+=("$package"); done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "installing with apt-get: ${missing[*]}"
  refresh_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

has_boost() {
  local version
  version=$(awk '$1 == "#define" && $2 == "BOOST_VERSION" { print $3 }' /usr/include/boost/version.hpp 2>/dev/null || true)
  [ "${version:-0}" -ge 108100 ]
}

# Debian 12's default Boost is too old, and its 1.81 is gone from later releases.
boost_package() {
  local version
  ! has_boost || return 0
  refresh_package_lists >&2
  version=$(LC_ALL=C apt-cache policy libboost-dev | awk '$1 == "Candidate:" { print $2 }')
  if dpkg --compare-versions "${version:-0}" ge 1.81; then
    echo libboost-dev
  elif apt-cache show libboost1.81-dev >/dev/null 2>&1; then
    echo libboost1.81-dev
  else
    die "this release has no Boost 1.81; use Debian 12, Ubuntu 24.04 or later, or see 'Without root' in docs/building.md"
  fi
}

build_packages=(g++ cmake ninja-build libcli11-dev libfmt-dev nlohmann-json3-dev libssl-dev zlib1g-dev
  libxxhash-dev libgloo-dev libopenblas-dev)

# Prints why the distribution's packages cannot build ddprun here, or nothing if they can.
obstacle_to_system_packages() {
  local libc package
  if ! command -v apt-get >/dev/null; then
    echo "this is not Debian or Ubuntu"
    return
  fi
  # The releases before glibc 2.36, such as Ubuntu 22.04, are those with g++ 11 and Boost 1.74.
  libc=$(getconf GNU_LIBC_VERSION)
  if dpkg --compare-versions "${libc#* }" lt 2.36; then
    echo "this release's g++, CMake and Boost are too old"
  elif ! can_be_root; then
    for package in "${build_packages[@]}"; do
      is_installed "$package" || { echo "installing $package needs root" && return; }
    done
    has_boost || echo "installing Boost 1.81 needs root"
  fi
}

# Installs the build's packages and any others that are named.
install_build_packages() {
  local boost
  boost=$(boost_package)
  install_packages "${build_packages[@]}" ccache ${boost:+"$boost"} "$@"
}

# Unpacks packages into build/tools instead of installing them, for those that would bring a service.
# The libraries that they need are installed.
unpack_packages() {
  local tools=$root/build/tools folder archive libraries
  [ "$(cat "$tools/.packages" 2>/dev/null)" != "$*" ] || return 0
  say "unpacking into $tools: $*"
  rm -rf "$tools"
  mkdir -p "$tools"
  (cd "$tools" && { apt-get download -qq "$@" 2>/dev/null || { refresh_package_lists && apt-get download -qq "$@"; }; })
  # Some packages still put files in /bin and /lib, which are links into /usr.
  mkdir -p "$tools"/usr/{bin,lib,sbin}
  for folder in bin lib sbin; do [ -e "$tools/$folder" ] || ln -s "usr/$folder" "$tools/$folder"; done
  mapfile -t libraries < <(for archive in "$tools"/*.deb; do
    dpkg-deb --show --showformat "\${Pre-Depends},\${Depends}," "$archive"
  done | tr , '\n' | awk '$1 ~ /^lib/ { print $1 }' | sort -u)
  install_packages "${libraries[@]}"
  for archive in "$tools"/*.deb; do
    dpkg-deb --fsys-tarfile "$archive" | tar --extract --keep-directory-symlink --directory "$tools"
    rm "$archive"
  done
  echo "$*" >"$tools/.packages"
}

# A shell that has conda as a function leaves its path in these variables, and maybe not on PATH.
conda_program() {
  type -P micromamba || type -P mamba || type -P conda || type -P "${MAMBA_EXE:-}" || type -P "${CONDA_EXE:-}"
}

# usage: conda_environment PREFIX PLATFORM PACKAGE...
conda_environment() {
  local prefix=$1 platform=$2
  shift 2
  [ "$(cat "$prefix/.packages" 2>/dev/null)" != "$*" ] || return 0
  say "installing from conda-forge into $prefix: $*"
  rm -rf "$prefix"
  CONDA_SUBDIR=$platform "$(conda_program)" create --quiet --yes --prefix "$prefix" --override-channels \
    --channel conda-forge "$@" >/dev/null
  echo "$*" >"$prefix/.packages"
}

# usage: python_environment NAME PYTHON_VERSION PACKAGE...
# Makes build/python/NAME from conda-forge where that is at hand, and otherwise with venv and pip.
python_environment() {
  local prefix=$root/build/python/$1 version=$2 conda
  shift 2
  [ "$(cat "$prefix/.packages" 2>/dev/null)" != "$version $*" ] || return 0
  rm -rf "$prefix"
  if conda=$(conda_program); then
    say "installing from conda-forge into $prefix: python=$version $*"
    "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "python=$version" "$@" >/dev/null
  else
    install_packages python3-venv
    say "installing with pip into $prefix: ${*/pytorch-cpu/torch}"
    [[ " $* " != *" pytorch-cpu "* ]] || say "(PyPI's torch takes several GB; with micromamba on PATH, a small CPU build is used)"
    /usr/bin/python3 -m venv "$prefix"
    "$prefix/bin/python" -m pip install --quiet "${@/pytorch-cpu/torch}"
  fi
  echo "$version $*" >"$prefix/.packages"
}

# usage: pip_environment NAME PACKAGE...
# Makes build/python/NAME with PyPI's builds, which are what users run.
pip_environment() {
  local prefix=$root/build/python/$1
  shift
  [ "$(cat "$prefix/.packages" 2>/dev/null)" != "$*" ] || return 0
  say "installing with pip into $prefix: $*"
  "$root/build/python/tests/bin/python" -m venv --clear "$prefix"
  "$prefix/bin/python" -m pip install --quiet --no-cache-dir --no-compile "$@"
  echo "$*" >"$prefix/.packages"
}

# usage: torch_environment VERSION
# PyTorch's CUDA build takes 6 GB.
torch_environment() { pip_environment "torch-$1" "torch==$1" numpy pytest pytest-xdist safetensors; }
