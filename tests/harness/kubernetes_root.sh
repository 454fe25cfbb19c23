#!/usr/bin/env bash
# Runs a command in a root where a kubelet can change nothing of the machine's. It is pid 1 of fresh
# namespaces, and only the cluster's own directory and cgroups are writable.
# usage: kubernetes_root.sh DIRECTORY [--read PATH | --cgroup PATH NAME]... COMMAND...
set -euo pipefail
own=$1
root=$own/root
shift

mkdir "$root"
mount -t tmpfs -o mode=755 none "$root"
mkdir -p "$root"/{dev,etc,machine,proc,run,sys,tmp,usr,var/lib,var/log} "$root$own"
ln -s usr/{bin,lib,lib64,sbin} "$root"
ln -s /run "$root/var/run"
mount --bind -o ro /usr "$root/usr"
mount --bind "$own/etc" "$root/etc"
mount --bind "$own" "$root$own"
mount -t sysfs -o ro none "$root/sys"
mount -t tmpfs -o mode=755 none "$root/sys/fs/cgroup"
while [[ $1 = --* ]]; do
  if [ "$1" = --read ]; then
    mount --mkdir --bind -o ro "$2" "$root$2"
    shift 2
  else
    mount --mkdir --bind "$2" "$root/sys/fs/cgroup/$3"
    shift 3
  fi
done

# Only the network's settings belong to a namespace. A kubelet would set these six for the whole
# machine, so it is shown the values that it wants.
mount -t proc none "$root/proc"
mount --bind "$root/proc/sys/net" "$root/proc/sys/net"
mount --rbind "$root/proc/sys" "$root/proc/sys"
mount -o remount,bind,ro "$root/proc/sys"
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  shown=$(mktemp --tmpdir="$root/run")
  echo "${setting#*=}" >"$shown"
  mount --bind -o ro "$shown" "$root/proc/sys/${setting%=*}"
done

for device in full null random tty urandom zero; do cp -a "/dev/$device" "$root/dev"; done
ln -s null "$root/dev/kmsg"

cd "$root"
pivot_root . machine
umount --lazy /machine
mount --make-rshared /
exec "$@"
