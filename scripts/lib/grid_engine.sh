# shellcheck shell=bash
# Grid Engine, for tests/harness/grid_engine.py. It needs setup.sh.

# Installing the packages would start their servers, so they are unpacked into build/grid-engine.
unpack_grid_engine() {
  local folder=${root:?}/build/grid-engine archive
  local packages=(gridengine-client gridengine-common gridengine-exec gridengine-master)
  [ "$(cat "$folder/.packages" 2>/dev/null)" != "${packages[*]}" ] || return 0
  install_packages libdb5.3 libhwloc15 libjemalloc2 libmunge2 libtirpc3
  say "unpacking into $folder: ${packages[*]}"
  rm -rf "$folder"
  mkdir -p "$folder"
  (cd "$folder" && { apt-get download -qq "${packages[@]}" 2>/dev/null ||
    { refresh_package_lists && apt-get download -qq "${packages[@]}"; }; })
  for archive in "$folder"/*.deb; do
    dpkg-deb --extract "$archive" "$folder"
    rm "$archive"
  done
  echo "${packages[*]}" >"$folder/.packages"
}
