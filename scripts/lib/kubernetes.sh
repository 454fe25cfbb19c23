# shellcheck shell=bash
# Source it after setup.sh.

# Puts the programs of a one-node cluster in build/kubernetes/bin, and installs no service.
# Without conda-forge it does nothing, and the tests that need a cluster are skipped.
install_kubernetes() {
  # shellcheck disable=SC2154 # setup.sh sets root
  local prefix=$root/build/kubernetes archive
  # Later kubelets refuse cgroup v1 by default.
  local from_conda=(etcd coredns kubernetes-{server,node,client}"=1.34")
  local from_debian=(containerd runc containernetworking-plugins)
  local wanted="${from_conda[*]} ${from_debian[*]}"
  [ "$(cat "$prefix/.packages" 2>/dev/null)" != "$wanted" ] || return 0
  conda_program >/dev/null || return 0
  install_packages libseccomp2
  say "unpacking into $prefix: $wanted"
  rm -rf "$prefix"
  "$(conda_program)" create --quiet --yes --no-deps --prefix "$prefix" --override-channels \
    --channel conda-forge "${from_conda[@]}" >/dev/null
  (cd "$prefix" && { apt-get download -qq "${from_debian[@]}" 2>/dev/null ||
    { refresh_package_lists && apt-get download -qq "${from_debian[@]}"; }; })
  for archive in "$prefix"/*.deb; do
    dpkg-deb --extract "$archive" "$prefix/debian"
    rm "$archive"
  done
  mv "$prefix"/debian/usr/{bin/{containerd,containerd-shim-runc-v2,ctr},sbin/runc} \
    "$prefix"/debian/usr/lib/cni/{bridge,host-local,loopback} "$prefix/bin"
  rm -rf "$prefix/debian"
  echo "$wanted" >"$prefix/.packages"
}
