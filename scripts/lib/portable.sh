# shellcheck shell=bash disable=SC2154
# The build that runs on any Linux with glibc 2.17. All that it needs goes into build/, without root.
# It is sourced after setup.sh.

portable=$root/build/wheel

# usage: conda_platform MACHINE
conda_platform() { echo "linux-${1/x86_64/64}"; }

portable_tools() {
  python_environment wheel 3.12 pip cmake ninja scikit-build-core wheel auditwheel patchelf \
    libboost-devel cli11 nlohmann_json fmt xxhash
  PATH=$root/build/python/wheel/bin:$PATH
}

# conda-forge has no Gloo. This takes the distribution's source package, with package lists of its
# own so that the machine's stay as they are.
fetch_gloo() {
  local folder=$portable/gloo options file
  [ -z "${GLOO_SOURCE:-}" ] || [ -e "$GLOO_SOURCE/gloo/allreduce.h" ] ||
    die "GLOO_SOURCE must name a checkout of Gloo, but $GLOO_SOURCE has no gloo/allreduce.h"
  if [ -z "${GLOO_SOURCE:-}" ] && [ ! -e "$folder/source" ]; then
    command -v apt-get >/dev/null || return 1
    say "downloading Gloo's source package into $folder"
    rm -rf "$folder"
    mkdir -p "$folder"/{lists/partial,parts,unpacked}
    for file in /etc/apt/sources.list /etc/apt/sources.list.d/*.{list,sources}; do
      # Only the distribution's own lists. Debian 12 gets 13's Gloo, which the wheels are tested with.
      grep -qsE '^[^#]*/(debian|ubuntu)(-ports)?/?( |$)|^[^#]*mirror\+file:' "$file" || continue
      sed -E 's/^deb /deb-src /; s/^Types:.*/Types: deb-src/; s/bookworm/trixie/g' "$file" >"$folder/parts/${file##*/}"
    done
    options=(-qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$folder/parts"
      -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${options[@]}" update 2>"$folder/update.log" || cat "$folder/update.log" >&2
    (cd "$folder" && apt-get "${options[@]}" source --download-only gloo >/dev/null) || return 1
    tar --extract --directory "$folder/unpacked" --file "$folder"/gloo_*.orig.tar.?z || return 1
    # Some releases' archives have a folder at the top, and some have none.
    file=$(find "$folder/unpacked" -path '*/gloo/allreduce.h' -print -quit)
    mv "${file%/gloo/allreduce.h}" "$folder/source"
  fi
  gloo_source=$(realpath "${GLOO_SOURCE:-$folder/source}")
}

# usage: build_gloo FOLDER CMAKE_OPTION...
build_gloo() {
  local folder=$1/gloo
  [ "$(cat "$folder/.source" 2>/dev/null)" != "$gloo_source" ] || return 0
  say "building Gloo in $folder"
  rm -rf "$folder"
  mkdir -p "$folder"
  # Its older releases rely on includes that g++ 13 dropped, and on policies that CMake 4 dropped.
  {
    cmake -S "$gloo_source" -B "$folder/build" -GNinja -DCMAKE_BUILD_TYPE=Release "${@:2}" \
      -DCMAKE_{INSTALL_PREFIX="$folder",POSITION_INDEPENDENT_CODE=ON,POLICY_VERSION_MINIMUM=3.5} \
      -DCMAKE_CXX_FLAGS="-w -include cstdint -include array -ffile-prefix-map=$gloo_source/=" \
      -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" &&
      cmake --build "$folder/build" --target install
  } >"$folder/log" 2>&1 || die "building Gloo failed; see $folder/log"
  echo "$gloo_source" >"$folder/.source"
}

# The licences ask to go with the code that is linked in.
# usage: collect_licences DESTINATION PREFIX PACKAGE...
collect_licences() {
  local package unpacked
  for package in "${@:3}"; do
    unpacked=$(python -c 'import json, sys; print(json.load(open(sys.argv[1]))["extracted_package_dir"])' \
      "$2/conda-meta/$package"-[0-9]*.json)
    [ -d "$unpacked/info/licenses" ] || die "$package's licence is gone from conda's cache; remove $2 and try again"
    cp -rT "$unpacked/info/licenses" "$1/${package%%_linux*}"
  done
}

# Of cuBLAS and NCCL only the headers are used. CUDA 12's runtime works with the drivers of 12 and 13,
# and 12.8 is the first that knows Blackwell.
portable_cuda() {
  conda_environment "$portable/cuda" linux-64 --no-deps cuda-{nvcc-tools,crt-tools,nvvm-tools,nvvm-impl}=12.8 \
    cuda-{nvcc-dev,nvvm-dev,crt-dev,cccl,cudart-dev,cudart-static}_linux-64=12.8 libcublas-dev=12.8 nccl=2.26
}

# Leaves the wheel, and its files as an installation in tree/, in build/wheel/MACHINE.
# usage: build_portable MACHINE with-gpus|cpu-only
build_portable() {
  local machine=$1 folder=$portable/$1 platform cross=() settings=()
  local licences=$folder/licences triple=$1-conda-linux-gnu tools=$root/build/python/wheel
  platform=$(conda_platform "$machine")
  conda_environment "$folder/compiler" "$(conda_platform "$(uname -m)")" "gxx_impl_$platform=14" "sysroot_$platform=2.17"
  conda_environment "$folder/libraries" "$platform" openssl=3 zlib 'openblas=0.3.30=pthreads*'
  local -x PATH=$folder/compiler/bin:$PATH CC=$triple-gcc CXX=$triple-g++ CUDAHOSTCXX=$triple-g++
  [ "$machine" = "$(uname -m)" ] || cross=(-DCMAKE_SYSTEM_NAME=Linux "-DCMAKE_SYSTEM_PROCESSOR=$machine")

  rm -rf "$licences" "$folder"/{*.whl,unpacked,tree}
  mkdir -p "$licences"
  collect_licences "$licences" "$folder/libraries" openssl zlib openblas
  mv "$licences/openssl/LICENSE.txt" "$folder/libraries/" && rmdir "$licences/openssl"
  collect_licences "$licences" "$tools" libboost-headers cli11 nlohmann_json fmt xxhash
  if [ -n "${gloo_source:-}" ]; then
    build_gloo "$folder" "${cross[@]}"
    install -D -m 644 "$gloo_source/LICENSE" "$licences/gloo/LICENSE"
  fi
  if [ "$2" = with-gpus ]; then
    portable_cuda
    collect_licences "$licences" "$portable/cuda" cuda-cudart-static_linux-64
    settings=(DDPRUN_CUDA=ON "DDPRUN_PORTABLE_CUDA=$portable/cuda")
  else
    settings=(DDPRUN_CUDA=OFF)
  fi
  settings+=("CMAKE_PREFIX_PATH=$folder/libraries;$folder/gloo;$tools" "DDPRUN_PORTABLE=ON"
    "DDPRUN_BUNDLED_OPENSSL=$folder/libraries" "DDPRUN_LICENCES=$licences" "DDPRUN_WERROR=${DDPRUN_WERROR:-OFF}")
  [ ${#cross[@]} = 0 ] || settings+=("DDPRUN_MANUAL_WRITER=$portable/$(uname -m)/build/launcher/write_manual")

  say "building for $machine"
  CMAKE_ARGS="${cross[*]}" SKBUILD_BUILD_DIR=$folder/build \
    python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$folder" "$root" \
    "${settings[@]/#/-Ccmake.define.}"
  finish_wheel "$machine"
}

# usage: finish_wheel MACHINE
finish_wheel() {
  local folder=$portable/$1 file
  wheel unpack --dest "$folder/unpacked" "$folder"/*.whl >/dev/null
  rm "$folder"/*.whl
  ln -s "$folder"/unpacked/*/*.data/data "$folder/tree"
  # conda-forge's compiler adds its own folder to every search path.
  patchelf --remove-rpath "$folder/tree/bin/ddprun"
  for file in "$folder"/tree/lib/ddprun/libddprun_*; do patchelf --set-rpath "\$ORIGIN" "$file"; done
  for file in "$folder"/tree/libexec/ddprun/{train,probe}; do patchelf --set-rpath "\$ORIGIN/../../lib/ddprun" "$file"; done
  wheel pack --dest-dir "$folder" "$folder"/unpacked/* >/dev/null
  wheel tags --remove --platform-tag "manylinux_2_17_$1" "$folder"/*.whl >/dev/null
}
